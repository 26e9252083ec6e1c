"""Roundel beside its peers. Each module prints one Markdown table; docs/benchmarks.md has the method."""
