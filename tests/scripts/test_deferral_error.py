"""The script behind the figure in docs/deferred.md."""

import pytest


@pytest.fixture
def run(script, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "error.png"), "--steps=40"])
    return script("parts.deferral_error")


def test_the_bound_holds_and_is_drawn(run, tmp_path):
    run.main()
    assert (tmp_path / "error.png").read_bytes().startswith(b"\x89PNG")


def test_the_bound_is_close_to_the_error(run):
    for case in run.CASES:
        error, bound, _ = run.measure(case, 40)
        assert max(error) <= max(bound) < 3 * max(error)


def test_an_error_above_the_bound_fails(run, monkeypatch):
    monkeypatch.setattr(run, "two_term_bound", lambda *_: 1e-12)
    monkeypatch.setattr(run, "draw", lambda *_: None)
    with pytest.raises(SystemExit, match="does not hold"):
        run.main()
