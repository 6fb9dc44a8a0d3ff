"""Each benchmark runs bertsmith beside its peer, and returns its section of docs/benchmarks.md."""
