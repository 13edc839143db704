import importlib
import pkgutil

import pytest

import benchmarks

HELPERS = {"__main__", "figures", "generated", "peers", "processes", "race"}
HELPERS |= {"cpu_contenders", "load_generator", "populations", "vectors"}


@pytest.mark.parametrize("name", sorted({each.name for each in pkgutil.iter_modules(benchmarks.__path__)} - HELPERS))
def test_each_benchmark_starts(name, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, "--help"])
    with pytest.raises(SystemExit):
        importlib.import_module(f"benchmarks.{name}").main()
    assert capsys.readouterr().out.startswith("usage:")
