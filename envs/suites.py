"""Well-known sets of envs, by name."""

_ATARI_57 = """
    Alien Amidar Assault Asterix Asteroids Atlantis BankHeist BattleZone BeamRider Berzerk Bowling Boxing Breakout
    Centipede ChopperCommand CrazyClimber Defender DemonAttack DoubleDunk Enduro FishingDerby Freeway Frostbite
    Gopher Gravitar Hero IceHockey Jamesbond Kangaroo Krull KungFuMaster MontezumaRevenge MsPacman NameThisGame
    Phoenix Pitfall Pong PrivateEye Qbert Riverraid RoadRunner Robotank Seaquest Skiing Solaris SpaceInvaders
    StarGunner Surround Tennis TimePilot Tutankham UpNDown Venture VideoPinball WizardOfWor YarsRevenge Zaxxon
"""
SUITES = {
    "atari-57": [f"{game}-v5" for game in _ATARI_57.split()],
    "atari-5": [f"{game}-v5" for game in ("BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert")],
    "classic-control": ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"],
    "mujoco": [f"{body}-v4" for body in ("Ant", "HalfCheetah", "Hopper", "Humanoid", "Swimmer", "Walker2d")],
}
