SERVICES := $(BUILD)/tests/services
TEST_PROGRAMS += $(SERVICES)/service.app $(SERVICES)/probe.enclave
$(SERVICES)/service.app $(SERVICES)/probe.elf: tests/services/probe.h
$(SERVICES)/probe.enclave: SIGN_FLAGS := --threads 2
