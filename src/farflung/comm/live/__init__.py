"""Hosts that come and go. A coordinator says who takes part, and the hosts send to each other over encrypted links."""
