TESTS := $(BUILD)/tests

# $(RUN_CASES) PROGRAM... [-- options for `nestedsgx run`]: see docs/testing.md.
RUN_CASES := $(TESTS)/run-cases

$(RUN_CASES): FORCE
	$(CARGO) build --locked --release -p nestedsgx-test-harness
	install -C -D $(RELEASE)/run-cases $@

# The kernel's own selftests, unchanged. They look for test_encl.elf in the working directory.
SELFTESTS := $(CACHE)/sgx-selftests

$(SELFTESTS)/test_sgx: | kernel-source
	mkdir -p '$(@D)'
	env -u MAKEFLAGS make -s -C '$(KERNEL_SOURCE)/tools/testing/selftests/sgx' OUTPUT='$(@D)'
