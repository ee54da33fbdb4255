import numpy as np

from colplug import Collection
from colplug.storage.commits import Commits


def test_merging_small_files_leaves_the_large_ones_alone(tmp_path):
    def add(count):
        kb.add([""] * count, vectors=np.zeros((count, 0, 8)))

    def files():
        return set((tmp_path / "passages.lance" / "data").iterdir())

    kb = Collection(tmp_path)
    for _ in range(10):
        add(3_000)
    kb.optimize()
    large = files()
    for _ in range(25):
        add(260)
    with kb.internals.backend.lock():
        (commits := Commits(kb.internals.backend)).tidy(0)
    assert commits.fragments() <= 30
    assert large < files()
    assert kb.count() == 36_500
