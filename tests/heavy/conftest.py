from pathlib import Path


def pytest_ignore_collect(config):
    """These tests run only when they are named, as tests/heavy/run names them."""
    here = Path(__file__).parent
    named = (Path(config.invocation_params.dir, arg.partition("::")[0]).resolve() for arg in config.args)
    return None if any(path.is_relative_to(here.resolve()) for path in named) else True
