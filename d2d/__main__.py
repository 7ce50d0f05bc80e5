import sys

from d2d.cli import command

sys.exit(command())
