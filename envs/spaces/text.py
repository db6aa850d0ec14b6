"""Text as tokens that are the same in every process, with no vocabulary to learn or store."""

import functools
import re
import zlib

import numpy as np

VOCABULARY_SIZE = 2**16
_WORD_OR_MARK = re.compile(r"\w+|[^\w\s]")


@functools.lru_cache(maxsize=4096)
def tokenize(text: str | bytes, length: int) -> np.ndarray:
    """Hashes each word and punctuation mark to 1..65535, and pads with 0. Bytes are zero-padded UTF-8."""
    words = _WORD_OR_MARK.findall(text.rstrip(b"\0").decode() if isinstance(text, bytes) else text)
    if len(words) > length:
        raise ValueError(f"it has {len(words)} words and the limit is {length}")
    tokens = np.zeros(length, np.int32)
    tokens[: len(words)] = [zlib.crc32(word.encode()) % (VOCABULARY_SIZE - 1) + 1 for word in words]
    tokens.flags.writeable = False
    return tokens
