"""Recognizes word vectors in a pickle, and tells the user how to convert them. The pickle is never loaded."""

import re
import shlex

from bertsmith.errors import InputError

# From protocol 2 on there is a mark. Before, a file starts with a class, a list or a dict.
PICKLE = re.compile(rb"\x80[\x02-\x05]|\(?c[\w.]+\n\w+\n|\([dl]p\d+\n|[\]}]q[\x00\x01]")
DICT = re.compile(rb"(\x80.(\x95.{8})?)?(}|\(d)", re.DOTALL)

LOAD = "import sys, numpy as np; x = np.load(sys.argv[1], allow_pickle=True); "
CONVERT_ARRAY = LOAD + "np.save('vectors.npy', np.stack(x).astype('float32'))"
CONVERT_DICT = LOAD + "np.savez('vectors.npz', words=list(x), vectors=list(x.values()))"
CONVERT_ARCHIVE = LOAD + "np.savez('vectors.npz', **{name: x[name].tolist() for name in x})"
CONVERT_TENSOR = "import sys, numpy, torch; numpy.save('vectors.npy', torch.load(sys.argv[1], 'cpu').detach().float())"
CONVERT_GENSIM = (
    "import sys, gensim; x = gensim.utils.SaveLoad.load(sys.argv[1]); "
    "getattr(x, 'wv', x).save_word2vec_format('vectors.txt')"
)


def pickle_error(source: str, start: bytes) -> InputError:
    """Build the error for a pickle, with the conversion that suits its first bytes."""
    return conversion_error(
        source, CONVERT_GENSIM if b"gensim" in start else CONVERT_DICT if DICT.match(start) else CONVERT_ARRAY
    )


def conversion_error(source: str, code: str) -> InputError:
    """Build the error that tells the user to convert a pickle with `code`."""
    unpack = "unpack it and " * source.lower().endswith(".gz")
    name = shlex.quote(source[:-3] if unpack else source)
    return InputError(
        f"{source} holds a pickle, which can run any code when it is opened. If you trust it, {unpack}convert it: "
        f'python -c "{code}" {name}'
    )
