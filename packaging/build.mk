# What an installation has beside the product, and the Debian packages.

SHARE := $(BUILD)/share
BASH_COMPLETION := bash-completion/completions/nestedsgx
FISH_COMPLETION := fish/vendor_completions.d/nestedsgx.fish
ZSH_COMPLETION := zsh/site-functions/_nestedsgx
COMPLETIONS := $(BASH_COMPLETION) $(FISH_COMPLETION) $(ZSH_COMPLETION)
EXAMPLE := $(addprefix $(LIB)/example/,demo.app vault.enclave)

BUILD_TARGETS += $(LIB)/nestedsgx-policy.service $(LIB)/keep-firmware.sh $(EXAMPLE) \
	$(SHARE)/man/man1/nestedsgx.1 $(addprefix $(SHARE)/,$(COMPLETIONS))

.PHONY: install-share uninstall-share deb test-packages test-cargo-install test-guest test-evacuate \
	test-kubernetes test-uefi

$(LIB)/nestedsgx-policy.service: packaging/nestedsgx-policy.service
	install -D -m 644 $< $@

$(LIB)/keep-firmware.sh: packaging/keep-firmware.sh
	install -D $< $@

$(EXAMPLE): $(LIB)/example/%: $(BUILD)/examples/secret/%
	install -D $< $@

$(SHARE)/man/man1/nestedsgx.1: $(BIN)/nestedsgx
	rm -rf $(@D)
	$< manual $(@D)

$(addprefix $(SHARE)/,$(COMPLETIONS)): $(SHARE)/%: $(BIN)/nestedsgx
	@mkdir -p $(@D)
	$< completions $(firstword $(subst /, ,$(subst -, ,$*))) >$@

install: install-share
install-share: all
	install -D -m 644 -t '$(DESTDIR)$(PREFIX)/share/man/man1' $(SHARE)/man/man1/*
	for file in $(COMPLETIONS); do \
		install -D -m 644 $(SHARE)/$$file '$(DESTDIR)$(PREFIX)'/share/$$file || exit; done

uninstall: uninstall-share
uninstall-share:
	rm -f '$(DESTDIR)$(PREFIX)'/share/man/man1/nestedsgx*.1 \
		$(patsubst %,'$(DESTDIR)$(PREFIX)/share/%',$(COMPLETIONS))

DEB := $(BUILD)/deb
DEB_FILES := $(DEB)/source/debian/tmp
DEB_VERSION ?= $$($(NESTEDSGX) --version | cut -d ' ' -f 2)

deb: all
	@vm/setup.sh packages debhelper dh-dkms
	rm -rf $(DEB)
	mkdir -p $(DEB_FILES)/driver
	cp -R packaging/debian $(DEB)/source/
	$(MAKE) -s --assume-old=all install DESTDIR=$(DEB_FILES) PREFIX=/usr
	cp -R README.md CHANGELOG.md LICENSE-MIT docs guest-driver/*.rules $(DEB_FILES)/
	cp -R guest-driver/*.[ch] guest-driver/include guest-driver/Kbuild $(DEB_FILES)/driver/
	printf 'nestedsgx (%s) unstable; urgency=medium\n\n  * Built by make deb.\n\n -- %s  %s\n' \
		"$(DEB_VERSION)" 'NestedSGX <root@localhost>' "$$(date -R)" >$(DEB)/source/debian/changelog
	cd $(DEB)/source && MAKEFLAGS= DEB_RULES_REQUIRES_ROOT=no debian/rules binary

# These are too slow for `make test`, or need more than it has: see docs/packages.md.
test-packages: deb
	packaging/tests/packages.sh $(DEB)

test-cargo-install: setup
	packaging/tests/cargo-install.sh

test-guest: deb $(BUILD)/tests/run-cases $(patsubst %,$(BUILD)/tests/sgx/%.app,entry registers outside) \
		$(patsubst %,$(BUILD)/tests/enclaves/%.enclave,probe small bare notify)
	@vm/setup.sh packages mmdebstrap e2fsprogs
	packaging/tests/guest.sh $(DEB) $(BUILD)/guest

UEFI_PARTS := $(CACHE)/uefi
LAUNCH_FLAGS ?= --memory 512M --epc 32M

test-uefi: example-provision
	@vm/setup.sh packages cpio e2fsprogs fdisk mtools
	@vm/setup.sh uefi '$(UEFI_PARTS)'
	packaging/tests/uefi.sh '$(UEFI_PARTS)' '$(KERNEL_DIR)' $(BUILD) $(LAUNCH_FLAGS)

test-evacuate: all $(addprefix $(BUILD)/examples/migrate/,server.app small.enclave)
	packaging/tests/evacuate.sh $(BUILD)/examples/migrate

test-kubernetes:
	packaging/tests/kubernetes.sh
