"""One stage of one run of a search, as a program. It starts and stops as a sweep's worker does."""

import json

from oribi.experiments.cli.workers import sweep_worker
from oribi.experiments.sweeps.jobs import Job


def train(job: Job) -> None:
    """Trains a job of `search.stages.make_job` in this process, and marks it as finished."""
    # JAX must not load before the cores are set.
    from oribi.experiments.cli import allocator
    from oribi.experiments.cli.train import read_run
    from oribi.experiments.training.trainer import Trainer
    from oribi.settings import given_values

    first_word, *words = job.all_words()
    stage = json.loads(first_word)
    env, (agent, network, settings) = read_run("train", words)
    last_step = round(stage["share"] * settings.steps)
    allocator.tune_for_env(env, settings.backend)
    with Trainer(agent, env, network=network, **given_values(settings)) as trainer:
        if stage["changes"]:
            trainer.set(**stage["changes"])
        if trainer.steps < last_step:  # It may have been stopped just as it got there.
            for report in trainer:
                if report["step"] >= last_step:
                    break
    job.mark_finished()


if __name__ == "__main__":
    sweep_worker.main(train)
