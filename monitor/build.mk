# The monitor's own code, compiled as the firmware's is and timed on the host.

.PHONY: bench-monitor
bench-monitor: setup
	@mkdir -p $(BUILD)/bench
	$(CARGO) run --locked --quiet --profile firmware -p nestedsgx-monitor-bench > $(BUILD)/bench/monitor.json
