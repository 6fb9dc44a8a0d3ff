"""Word vectors in a pickle, which is never opened: its owner is told how to convert it."""

import re
import shlex

from bertsmith.errors import InputError

# From protocol 2 on there is a mark. Before, a file starts with a class, a list or a dict.
PICKLE = re.compile(rb"\x80[\x02-\x05]|\(?c[\w.]+\n\w+\n|\([dl]p\d+\n|[\]}]q[\x00\x01]")
DICT = re.compile(rb"(\x80.(\x95.{8})?)?(}|\(d)", re.DOTALL)

LOAD = "import sys, numpy as np; x = np.load(sys.argv[1], allow_pickle=True); "
OF_ARRAY = LOAD + "np.save('vectors.npy', np.stack(x).astype('float32'))"
OF_DICT = LOAD + "np.savez('vectors.npz', words=list(x), vectors=list(x.values()))"
OF_ARCHIVE = LOAD + "np.savez('vectors.npz', **{name: x[name].tolist() for name in x})"
OF_TENSOR = "import sys, numpy, torch; numpy.save('vectors.npy', torch.load(sys.argv[1], 'cpu').detach().float())"
OF_GENSIM = (
    "import sys, gensim; x = gensim.utils.SaveLoad.load(sys.argv[1]); "
    "getattr(x, 'wv', x).save_word2vec_format('vectors.txt')"
)


def refused_pickle(source: str, start: bytes) -> InputError:
    return conversion(source, OF_GENSIM if b"gensim" in start else OF_DICT if DICT.match(start) else OF_ARRAY)


def conversion(source: str, code: str) -> InputError:
    unpack = "unpack it and " * source.lower().endswith(".gz")
    name = shlex.quote(source[:-3] if unpack else source)
    return InputError(
        f"{source} holds a pickle, which can run any code when it is opened. If you trust it, {unpack}convert it: "
        f'python -c "{code}" {name}'
    )
