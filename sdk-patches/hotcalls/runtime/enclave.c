/*
 * HotCalls inside the enclave.
 *
 * The queue gives the application no power that ECALLs and OCALLs do not: it can name a listed
 * public ECALL and its argument block, which the generated bridge checks as always, and it can
 * choose an OCALL's result and when it comes. The only addresses used here lie in the queue,
 * which is checked once and remembered inside the enclave.
 *
 * Defined before this text: NSGX_HOT_ECALLS and NSGX_HOT_OCALLS, the program's numbers of calls;
 * nsgx_hot_ecalls[], the bridge of each listed ECALL; and nsgx_hot_is_listed(), for an OCALL.
 */

static uint64_t nsgx_hot_attached;
static uint64_t nsgx_hot_taken[NSGX_HOT_SLOTS];

static struct nsgx_hot_queue *nsgx_hot_shared(void)
{
	return (struct nsgx_hot_queue *)(uintptr_t)nsgx_hot_load(&nsgx_hot_attached);
}

/* Keeps the processor from running ahead of the check before it. */
static void nsgx_hot_fence(void)
{
	__asm__ volatile("lfence" ::: "memory");
}

static int nsgx_hot_outside(uint64_t address, size_t size, size_t alignment)
{
	return address && address % alignment == 0 && address <= ~(uint64_t)0 - size &&
	       sgx_is_outside_enclave((const void *)(uintptr_t)address, size);
}

static sgx_status_t nsgx_hot_run_ecall(const void *context, uint64_t index, void *arguments)
{
	(void)context;
	/* The SDK lets nothing enter an enclave that has aborted, but a responder is inside already. */
	if (sgx_is_enclave_crashed())
		return SGX_ERROR_ENCLAVE_CRASHED;
	if (index >= NSGX_HOT_ECALLS)
		return SGX_ERROR_INVALID_FUNCTION;
	nsgx_hot_fence();
	if (!nsgx_hot_ecalls[index])
		return SGX_ERROR_INVALID_FUNCTION;
	nsgx_hot_fence();
	return nsgx_hot_ecalls[index](arguments);
}

static sgx_status_t nsgx_hot_attach(uint64_t address)
{
	if (!nsgx_hot_outside(address, sizeof(struct nsgx_hot_queue), __alignof__(struct nsgx_hot_queue)))
		return SGX_ERROR_INVALID_PARAMETER;
	nsgx_hot_fence();
	nsgx_hot_change(&nsgx_hot_attached, 0, address);
	return nsgx_hot_load(&nsgx_hot_attached) == address ? SGX_SUCCESS : SGX_ERROR_INVALID_STATE;
}

static sgx_status_t nsgx_hot_respond(uint64_t slot)
{
	struct nsgx_hot_queue *queue = nsgx_hot_shared();

	if (!queue)
		return SGX_ERROR_INVALID_STATE;
	if (slot >= NSGX_HOT_SLOTS)
		return SGX_ERROR_INVALID_PARAMETER;
	nsgx_hot_fence();
	nsgx_hot_serve(&queue->ecalls[slot], nsgx_hot_load(&queue->responder_spins),
		       nsgx_hot_run_ecall, NULL);
	return SGX_SUCCESS;
}

/* The ECALL after the program's last. */
static sgx_status_t nsgx_hot_control_ecall(void *arguments)
{
	const struct nsgx_hot_control *control = arguments;

	if (!nsgx_hot_outside((uintptr_t)control, sizeof(*control), sizeof(uint64_t)))
		return SGX_ERROR_INVALID_PARAMETER;
	nsgx_hot_fence();
	if (nsgx_hot_load(&control->version) != NSGX_HOT_VERSION)
		return SGX_ERROR_INVALID_VERSION;
	switch (nsgx_hot_load(&control->operation)) {
	case NSGX_HOT_ATTACH:
		return nsgx_hot_attach(nsgx_hot_load(&control->operand));
	case NSGX_HOT_SERVE:
		return nsgx_hot_respond(nsgx_hot_load(&control->operand));
	default:
		return SGX_ERROR_INVALID_PARAMETER;
	}
}

/* The OCALL after the program's last. */
static sgx_status_t nsgx_hot_wait(void *slot)
{
	return sgx_ocall(NSGX_HOT_OCALLS, slot);
}

/* The bridge has put the arguments on the untrusted stack, where a responder can read them. */
static sgx_status_t nsgx_hot_ocall(unsigned int index, void *arguments)
{
	struct nsgx_hot_queue *queue = nsgx_hot_shared();
	sgx_status_t status;

	/* In an enclave that has aborted, an ordinary OCALL never returns, and so ends the thread. */
	if (queue && nsgx_hot_is_listed(index, arguments) && !sgx_is_enclave_crashed() &&
	    nsgx_hot_call(queue->ocalls, nsgx_hot_taken, nsgx_hot_load(&queue->caller_spins),
			  nsgx_hot_wait, index, arguments, &status))
		return status;
	return sgx_ocall(index, arguments);
}
