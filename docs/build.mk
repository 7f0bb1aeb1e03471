LINT_TARGETS += lint-docs

.PHONY: lint-docs
lint-docs:
	docs/cited-tests.sh docs/security.md docs/sgx.md
