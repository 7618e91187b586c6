"""The entry point of `eblock` and of `python -m pipeline`."""

from pipeline.runtime.process import freeze_new_objects, own_process


def main() -> None:
    with own_process():
        with freeze_new_objects():
            from pipeline import cli
        cli.main()


if __name__ == "__main__":
    main()
