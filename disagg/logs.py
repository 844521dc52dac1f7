"""The logging set-up of our own processes. A program that uses `LLM` keeps its own set-up."""

import logging


def configure_logging(name: str, level: int) -> None:
    logging.basicConfig(
        format=f"%(asctime)s {name.replace('%', '%%')} %(levelname)s %(message)s", datefmt="%H:%M:%S"
    )
    for package in ("disagg", "transfer"):
        logging.getLogger(package).setLevel(level)
