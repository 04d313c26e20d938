from ckpttool.cli import run

run()
