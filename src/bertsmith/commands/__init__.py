"""One file per verb: the only place where the other parts are wired together."""
