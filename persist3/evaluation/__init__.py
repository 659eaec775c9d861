"""`persist3 evaluate`: the paper's experiments, honest and attack streams, and the ledger."""
