from types import SimpleNamespace

from pipeline.runtime import console


def test_the_time_estimate_excludes_the_warmup_updates(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(console, "time", clock)
    with console.show_progress("Search") as update_progress:
        for done, seconds in enumerate([0, 40, 20, *[1] * 20]):
            clock.now += seconds
            update_progress(done, 100)
    assert capsys.readouterr().err.splitlines() == ["Search 1%", "Search 2%", "Search 18%: 0:01:22 left"]
