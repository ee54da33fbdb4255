"""Any sequence of calls, through two handles, leaves the table equal to a dictionary."""

import operator
import tempfile

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from benchmarks.durability import WordHasher, check_scores, stored
from colplug import Collection, Passage

WORDS = ["apple", "banana", "cherry", "delta"]
IDS = st.sampled_from("abcdefgh")
BY_ID = operator.attrgetter("id")
GROUPS = st.integers(0, 2)
HANDLES = st.integers(0, 1)
PASSAGES = st.builds(
    Passage,
    id=IDS,
    text=st.lists(st.sampled_from(WORDS), max_size=3).map(" ".join),
    metadata=st.fixed_dictionaries({}, optional={"group": GROUPS}),
    encoded_text=st.none(),
    source=st.none(),
    source_hash=st.none(),
    extras=st.just({}),
)


class Machine(RuleBasedStateMachine):
    def __init__(self, on_disk):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.uri = self.folder.name if on_disk else None
        first = Collection(self.uri, model=WordHasher())
        second = Collection(self.uri, model=WordHasher(), cache_bytes=1) if on_disk else first
        self.handles, self.model = [first, second], {}

    def teardown(self):
        if self.uri:
            assert stored(self.uri) == {p.id: (p.text, p.source) for p in self.model.values()}
        for handle in self.handles:
            handle.close()
        self.folder.cleanup()

    def remove(self, test):
        """Returns how many passages passed the test."""
        before = len(self.model)
        self.model = {key: passage for key, passage in self.model.items() if not test(passage)}
        return before - len(self.model)

    @rule(by=HANDLES, passages=st.lists(PASSAGES, min_size=1, max_size=6, unique_by=BY_ID))
    def add(self, by, passages):
        self.handles[by].add_passages(passages)
        self.model |= {passage.id: passage for passage in passages}

    @rule(
        by=HANDLES,
        source=st.sampled_from("st"),
        passages=st.lists(PASSAGES, max_size=4, unique_by=BY_ID),
    )
    def replace(self, by, source, passages):
        self.handles[by].replace({source: passages})
        self.remove(lambda passage: passage.source == source)
        self.model |= {p.id: p.model_copy(update={"source": source}) for p in passages}

    @rule(by=HANDLES, key=IDS, group=GROUPS)
    def update_metadata(self, by, key, group):
        if key in self.model:
            self.handles[by].update_metadata({key: {"group": group}})
            self.model[key] = self.model[key].model_copy(update={"metadata": {"group": group}})

    @rule(by=HANDLES, keys=st.lists(IDS, max_size=3))
    def delete(self, by, keys):
        assert self.handles[by].delete(keys) == self.remove(lambda passage: passage.id in keys)

    @rule(by=HANDLES, group=GROUPS)
    def delete_by_filter(self, by, group):
        deleted = self.handles[by].delete(filter={"group": group})
        assert deleted == self.remove(lambda passage: passage.metadata == {"group": group})

    @rule(by=HANDLES)
    def optimize(self, by):
        self.handles[by].optimize()

    @rule(by=HANDLES)
    def reopen(self, by):
        self.handles[by].close()
        if self.uri:
            self.handles[by] = Collection(
                self.uri, model=WordHasher(), cache_bytes=1 if by else 1 << 30
            )

    @rule(by=HANDLES, word=st.sampled_from(WORDS), group=GROUPS)
    def filter(self, by, word, group):
        hits = self.handles[by].search(word, 9, filter={"group": group})
        wanted = {key for key, p in self.model.items() if p.metadata == {"group": group}}
        assert sorted(hit.id for hit in hits) == sorted(wanted)

    @invariant()
    def agrees(self):
        """The second handle is left to fall behind."""
        kb = self.handles[0]
        assert {passage.id: passage for passage in kb.find()} == self.model
        check_scores(
            "apple cherry", [hit for hit in kb.search("apple cherry", 9, mode="maxsim") if hit.text]
        )
        wanted = sorted(key for key, passage in self.model.items() if "apple" in passage.text)
        assert sorted(hit.id for hit in kb.search("apple", 9, mode="text")) == wanted


@pytest.mark.parametrize(("on_disk", "runs"), [(True, 12), (False, 4)])
def test_a_collection_behaves_like_a_dictionary(on_disk, runs):
    limits = settings(max_examples=runs, stateful_step_count=25)
    run_state_machine_as_test(lambda: Machine(on_disk), settings=limits)
