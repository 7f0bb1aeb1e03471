BUILD_TARGETS += $(LIB)/nestedsgx.ko

DRIVER_SOURCES := $(wildcard $(addprefix guest-driver/,*.h include/*.h src/*.[ch] src/*/*.[ch])) \
	guest-driver/Kbuild
DRIVER_BUILD := $(BUILD)/guest-driver
# Kbuild writes beside the sources, so it is given links to them.
KBUILD = mkdir -p $(addprefix $(BUILD)/,$(sort $(dir $(DRIVER_SOURCES)))) \
	&& $(foreach file,$(DRIVER_SOURCES),ln -sfr $(file) $(BUILD)/$(file) &&) \
	$(MAKE) -s -C '$(KERNEL_HEADERS)' M='$(abspath $(DRIVER_BUILD))' CONFIG_DEBUG_INFO_BTF_MODULES=

$(LIB)/nestedsgx.ko: $(DRIVER_SOURCES) $(KERNEL_DIR)/release
	@+$(KBUILD) modules
	mkdir -p $(@D) && strip --strip-debug -o $@ $(DRIVER_BUILD)/nestedsgx.ko

.PHONY: sparse-driver
sparse: sparse-driver
sparse-driver:
	@+$(KBUILD) C=2 CF=-Wsparse-error modules
