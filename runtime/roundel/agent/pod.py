"""The agent's entry point in a pod. Its arguments are the trainer's command."""

import os
import sys

from roundel.agent import protocol, worker
from roundel.agent.logs import say


def main() -> None:
    config = protocol.decode(protocol.Config, os.environ.pop(protocol.CONFIG_VARIABLE))
    address = os.environ.pop(protocol.ADDRESS_VARIABLE)
    # With no limit, the kubelet gives the node's allocatable processors.
    cpus = min(int(os.environ.pop(protocol.CPUS_VARIABLE)) / 1000, len(os.sched_getaffinity(0)))
    token = os.environ.pop(protocol.TOKEN_VARIABLE)
    host = worker.Host(address=address, listen="::" if ":" in address else "0.0.0.0", cpus=cpus, token=token)
    outcome = worker.run(config, host, sys.argv[1:])
    if outcome.failure:
        say(outcome.failure.headline)
    sys.exit(outcome.exit_code)
