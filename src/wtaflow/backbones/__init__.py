"""The built-in networks. They contain no label dropout, guidance or sampling."""
