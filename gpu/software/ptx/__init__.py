"""PTX text to LLVM IR. `lower.lower` shows the order of the steps."""
