"""The collective engine: a sequencer that agrees on what to launch next, and transports that move the bytes."""
