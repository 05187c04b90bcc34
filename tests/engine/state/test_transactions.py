from berth.engine.state.transactions import Journal


def change(journal, host):
    """As the ledger does it: both the change and its undoing touch the host."""
    journal.record(lambda: journal.touch(host))
    journal.touch(host)


def test_an_undone_trial_is_news_only_to_those_who_looked():
    journal = Journal()
    looked, did_not = journal.watch(), journal.watch()
    change(journal, "before")
    with journal.trial():
        change(journal, "seen")
        assert looked.take() == {"before", "seen"}
        change(journal, "unseen")
    assert looked.take() == {"seen"}
    assert did_not.take() == {"before"}


def test_a_kept_trial_is_news_unless_the_one_around_it_is_undone():
    journal = Journal()
    watcher = journal.watch()
    with journal.trial(), journal.trial() as inner:
        change(journal, "lost")
        inner.keep()
    with journal.trial() as trial:
        change(journal, "kept")
        trial.keep()
    assert watcher.take() == {"kept"}
    assert watcher.take() == set()


def test_a_watcher_that_seldom_looks_misses_nothing():
    journal = Journal()
    watcher, hosts = journal.watch(), {f"n{n}" for n in range(10_000)}
    for host in hosts:
        change(journal, host)
    assert watcher.take() == hosts
