"""PEtab problems: an SBML model, its experiments and their measurements."""
