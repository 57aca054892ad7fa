from tensorcheck.cli.main import run

run()
