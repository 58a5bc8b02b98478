"""The `tonsor` command, which is a C program that lies in this package."""

import os
import sys


def main() -> None:
    os.execv(os.path.join(os.path.dirname(__file__), "tonsor"), ["tonsor", *sys.argv[1:]])


if __name__ == "__main__":
    main()
