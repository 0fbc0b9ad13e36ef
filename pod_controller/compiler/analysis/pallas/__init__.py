"""Facts about Pallas kernels: what decides their course, and what memory they take."""
