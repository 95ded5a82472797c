"""DataLoader worker processes (`pool`), a line to each for when it hangs (`link`), and a disposable `fork`."""
