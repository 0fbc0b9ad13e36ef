"""Jobs: what may be submitted (`checks`), how it is sharded (`strategies`), where it is kept
(`store`, `files`), whose turn it is (`queue`), and the loop that trains it (`training`).
"""
