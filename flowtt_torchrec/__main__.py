"""`python -m flowtt_torchrec`, the same program as `flowtt`, except that Python imports the whole package first."""

from flowtt_torchrec.cli import main

if __name__ == "__main__":
    main()
