"""What SGLang would choose. The adapter and `explain` share these rules, which need no torch."""
