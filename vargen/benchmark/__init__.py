"""Speed against quality: benchmark runs, their reports, the audit and timings."""
