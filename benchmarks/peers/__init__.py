"""Reference implementations in librosa and PyTorch, which the speed benchmarks compare with."""
