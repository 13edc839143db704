import json
import os

import pytest
from click.testing import CliRunner
from hypothesis import settings

# Tests talk to localhost only, and report nothing to anyone.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    USE_HUB_KERNELS="NO",
)
os.environ.pop("FSTORE_STORE", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # on tiny models, more threads only wait for each other

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

OPT_IN_MARKERS = ("gpu", "weights")
END_TO_END = ("export", "generative", "workflows")  # folders whose tests are all slow


def is_slow(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    on_s3 = "s3_server" in item.fixturenames or any(isinstance(each, str) and each == "s3" for each in parameters)
    return on_s3 or item.path.parent.name in END_TO_END


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    """Tests that need a GPU or real weights run only when `-m` names their marker."""
    for item in filter(is_slow, items):
        item.add_marker(pytest.mark.slow)
    unwanted = [marker for marker in OPT_IN_MARKERS if marker not in config.option.markexpr]
    dropped = [item for item in items if any(item.get_closest_marker(marker) for marker in unwanted)]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FSTORE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def unchecked(monkeypatch):
    """Jobs take their fastest path as checked, so that all that reaches the model is theirs."""
    from featurestore.engine.torch.checking.check import PathCheck

    monkeypatch.setattr(PathCheck, "remembered", lambda self, path: 0.0)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run `fstore` in this process, in an empty folder. With --json it returns the parsed document."""
    from featurestore.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*words, fails=False, input=None):
        result = CliRunner().invoke(main, [str(word) for word in words], input=input, catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return json.loads(result.stdout) if "--json" in words and not fails else result.output

    return run
