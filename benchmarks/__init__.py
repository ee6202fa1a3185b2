"""Speed and memory measurements of twinpass and its peers. docs/benchmarks.md has the methods and the figures."""
