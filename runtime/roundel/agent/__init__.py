"""The agent: PID 1 of every training pod. It runs on any Python 3.10 or newer, with prometheus-client beside it."""
