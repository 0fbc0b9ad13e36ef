"""Jobs: what may be submitted (`checks`), how it is sharded (`strategies`), where it is kept
(`folders`, `store`, `files`), which pod it needs (`hardware`), whose turn it is (`queue`), and the
loop that trains it (`training`).
"""
