from support.cli_fixtures import model, run_cli, run_extract  # noqa: F401
