/* HotCalls in the application: its enclaves, and the way that each call takes. */

static pthread_once_t nsgx_hot_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t nsgx_hot_list_lock = PTHREAD_MUTEX_INITIALIZER; /* For adding to the list. */
static struct nsgx_hot_enclave *nsgx_hot_enclaves;

static void nsgx_hot_interrupted(int signal_number)
{
	(void)signal_number;
}

/* A child has no responders, and shares its enclaves with a parent that has. */
static void nsgx_hot_forked(void)
{
	nsgx_hot_budget = 0;
	nsgx_hot_enclaves = NULL;
	nsgx_hot_current = NULL;
}

static void nsgx_hot_initialise(void)
{
	struct sigaction action;
	cpu_set_t processors;

	if (!sched_getaffinity(0, sizeof(processors), &processors))
		nsgx_hot_budget = CPU_COUNT(&processors) / 2;
	if (!nsgx_hot_budget)
		return;
	pthread_atfork(NULL, NULL, nsgx_hot_forked);
	if (!sigaction(NSGX_HOT_SIGNAL, NULL, &action) && action.sa_handler == SIG_DFL) {
		memset(&action, 0, sizeof(action));
		action.sa_handler = nsgx_hot_interrupted;
		nsgx_hot_can_interrupt = !sigaction(NSGX_HOT_SIGNAL, &action, NULL);
	}
}

/*
 * Hands the enclave its queue, and scales the spinning to what an ordinary call costs here. On
 * failure, as with an enclave that was linked without HotCalls, every call stays ordinary.
 */
static sgx_status_t nsgx_hot_attach(struct nsgx_hot_enclave *enclave)
{
	const uint64_t spins = 256;
	uint64_t call_ns = UINT64_MAX, spins_ns = UINT64_MAX, spins_per_call;

	for (int trial = 0; trial < 4; trial++) {
		uint64_t start = nsgx_hot_now(), middle, end;
		sgx_status_t status = nsgx_hot_control(enclave, NSGX_HOT_ATTACH, (uintptr_t)&enclave->queue);

		if (status != SGX_SUCCESS)
			return status;
		middle = nsgx_hot_now();
		for (uint64_t i = 0; i < spins; i++)
			nsgx_hot_relax();
		end = nsgx_hot_now();
		if (middle - start < call_ns)
			call_ns = middle - start;
		if (end - middle < spins_ns)
			spins_ns = end - middle;
	}
	spins_per_call = call_ns * spins / (spins_ns + 1) + 1;
	nsgx_hot_store(&enclave->queue.caller_spins, NSGX_HOT_CALLER_SPIN_FACTOR * spins_per_call);
	nsgx_hot_store(&enclave->queue.responder_spins, NSGX_HOT_RESPONDER_SPIN_FACTOR * spins_per_call);
	nsgx_hot_store(&enclave->idle_ns, NSGX_HOT_RESPONDER_SPIN_FACTOR * call_ns);
	return SGX_SUCCESS;
}

static void nsgx_hot_make_pool(struct nsgx_hot_pool *pool, struct nsgx_hot_enclave *enclave,
			       struct nsgx_hot_slot *slots)
{
	pool->enclave = enclave;
	pthread_mutex_init(&pool->lock, NULL);
	for (size_t i = 0; i < NSGX_HOT_SLOTS; i++) {
		pool->responders[i].pool = pool;
		pool->responders[i].slot = &slots[i];
	}
}

/* A record that nothing refers to. The list is locked. */
static struct nsgx_hot_enclave *nsgx_hot_spare(void)
{
	struct nsgx_hot_enclave *enclave;

	for (enclave = nsgx_hot_enclaves; enclave; enclave = enclave->next)
		if (!nsgx_hot_load(&enclave->references))
			return enclave;
	enclave = aligned_alloc(__alignof__(*enclave), sizeof(*enclave));
	if (enclave) {
		enclave->next = nsgx_hot_enclaves;
		enclave->references = enclave->listed_id = 0;
		__atomic_store_n(&nsgx_hot_enclaves, enclave, __ATOMIC_RELEASE);
	}
	return enclave;
}

/* Lists an enclave, and returns a second reference to it. The list is locked. */
static struct nsgx_hot_enclave *nsgx_hot_list(const struct nsgx_hot_bridge *bridge, sgx_enclave_id_t id)
{
	const size_t kept = offsetof(struct nsgx_hot_enclave, queue);
	struct nsgx_hot_enclave *enclave = nsgx_hot_spare();

	if (!enclave)
		return NULL;
	memset((char *)enclave + kept, 0, sizeof(*enclave) - kept);
	enclave->id = id;
	enclave->bridge = bridge;
	nsgx_hot_make_pool(&enclave->ecalls, enclave, enclave->queue.ecalls);
	nsgx_hot_make_pool(&enclave->ocalls, enclave, enclave->queue.ocalls);
	nsgx_hot_store(&enclave->references, 2);
	nsgx_hot_store(&enclave->listed_id, id);
	return enclave;
}

/* Returns a reference to a listed enclave. */
static inline struct nsgx_hot_enclave *nsgx_hot_find(sgx_enclave_id_t id)
{
	struct nsgx_hot_enclave *enclave = __atomic_load_n(&nsgx_hot_enclaves, __ATOMIC_ACQUIRE);
	uint64_t references;

	while (enclave && nsgx_hot_load(&enclave->listed_id) != id)
		enclave = enclave->next;
	if (!enclave || !id)
		return NULL;
	do {
		references = nsgx_hot_load(&enclave->references);
		if (!references)
			return NULL;
	} while (!nsgx_hot_change(&enclave->references, references, references + 1));
	/* The record may have passed to another enclave before the reference was taken. */
	if (nsgx_hot_load(&enclave->listed_id) == id)
		return enclave;
	nsgx_hot_release(enclave);
	return NULL;
}

/* Gives up the list's reference, once. The caller has one of its own. */
static void nsgx_hot_unlist(struct nsgx_hot_enclave *enclave)
{
	if (nsgx_hot_change(&enclave->listed_id, enclave->id, 0))
		nsgx_hot_release(enclave);
}

/* An enclave's first ECALL. Returns a reference to it, unless every call is to be ordinary. */
static __attribute__((noinline)) struct nsgx_hot_enclave *
nsgx_hot_meet(const struct nsgx_hot_bridge *bridge, sgx_enclave_id_t id)
{
	struct nsgx_hot_enclave *enclave;
	int first;

	pthread_once(&nsgx_hot_once, nsgx_hot_initialise);
	if (!nsgx_hot_budget || !id)
		return NULL;
	pthread_mutex_lock(&nsgx_hot_list_lock);
	enclave = nsgx_hot_find(id);
	first = !enclave;
	if (first)
		enclave = nsgx_hot_list(bridge, id);
	pthread_mutex_unlock(&nsgx_hot_list_lock);

	if (enclave && first && nsgx_hot_attach(enclave) == SGX_ERROR_INVALID_ENCLAVE_ID)
		nsgx_hot_unlist(enclave);
	return enclave;
}

static sgx_status_t nsgx_hot_ordinary_ecall(struct nsgx_hot_enclave *enclave, int index, void *arguments)
{
	struct nsgx_hot_enclave *outer = nsgx_hot_current;
	sgx_status_t status;

	nsgx_hot_current = enclave;
	status = sgx_ecall(enclave->id, index, enclave->bridge->ocalls, arguments);
	if (status == SGX_ERROR_OUT_OF_TCS && nsgx_hot_close(&enclave->ecalls)) {
		/*
		 * The program's threads come first. Another may just have ended the responders, and the
		 * SDK sees that a thread has ended a little late.
		 */
		for (int tries = 0; tries < 100 && status == SGX_ERROR_OUT_OF_TCS; tries++) {
			usleep(100);
			status = sgx_ecall(enclave->id, index, enclave->bridge->ocalls, arguments);
		}
	}
	nsgx_hot_current = outer;
	return status;
}

/*
 * A listed ECALL found no responder. Had it found one, its caller would have run its OCALLs, so they
 * do not count as work for which their responder keeps a processor.
 */
static sgx_status_t nsgx_hot_missed_ecall(struct nsgx_hot_enclave *enclave, int index, void *arguments)
{
	sgx_status_t status;

	nsgx_hot_missed(&enclave->ecalls);
	status = nsgx_hot_ordinary_ecall(enclave, index, arguments);
	nsgx_hot_count_served(&enclave->ocalls);
	return status;
}

/* Runs an OCALL of the ECALL in `slot`, if it has posted one. */
static inline int nsgx_hot_serve_nested(void *context, struct nsgx_hot_slot *slot)
{
	struct nsgx_hot_enclave *enclave = context;
	struct nsgx_hot_slot *nested = &enclave->queue.nested[slot - enclave->queue.ecalls];

	if (nsgx_hot_load(&nested->state) != NSGX_HOT_POSTED ||
	    !nsgx_hot_change(&nested->state, NSGX_HOT_POSTED, NSGX_HOT_RUNNING))
		return 0;
	nsgx_hot_current = enclave;
	if (nsgx_hot_answer(nested, nsgx_hot_run_ocall, enclave->bridge))
		nsgx_hot_futex(&nested->state, FUTEX_WAKE, 1);
	nsgx_hot_current = NULL;
	return 1;
}

sgx_status_t nsgx_hot_ecall(struct nsgx_hot_bridge *bridge, sgx_enclave_id_t id, int index,
			    void *arguments)
{
	struct nsgx_hot_enclave *enclave = nsgx_hot_find(id);
	sgx_status_t status;

	if (!enclave)
		enclave = nsgx_hot_meet(bridge, id);
	if (!enclave)
		return sgx_ecall(id, index, bridge->ocalls, arguments);

	/* An ECALL from within an OCALL belongs on that OCALL's TCS, and under its allow list. */
	if (bridge->listed_ecalls[index] && !nsgx_hot_current && !nsgx_hot_load(&enclave->ecalls.closed)) {
		struct nsgx_hot_waiting waiting = {
			nsgx_hot_load(&enclave->queue.caller_spins), nsgx_hot_wait, nsgx_hot_serve_nested, enclave,
		};

		if (!nsgx_hot_call(enclave->queue.ecalls, NSGX_HOT_SLOTS, enclave->taken, waiting,
				   (uint64_t)index, arguments, &status))
			status = nsgx_hot_missed_ecall(enclave, index, arguments);
	} else {
		status = nsgx_hot_ordinary_ecall(enclave, index, arguments);
	}
	nsgx_hot_release(enclave);
	return status;
}

sgx_status_t nsgx_hot_ordinary_ocall(const struct nsgx_hot_bridge *bridge, size_t index, void *arguments)
{
	if (bridge->listed_ocalls[index] && nsgx_hot_current && nsgx_hot_current->bridge == bridge) {
		int error = errno;

		nsgx_hot_missed(&nsgx_hot_current->ocalls);
		errno = error;
	}
	return nsgx_hot_run_ocall(bridge, index, arguments);
}

sgx_status_t __wrap_sgx_destroy_enclave(sgx_enclave_id_t id)
{
	struct nsgx_hot_enclave *enclave = nsgx_hot_find(id);
	sgx_status_t status;

	if (enclave) {
		nsgx_hot_unlist(enclave);
		nsgx_hot_close(&enclave->ecalls);
		nsgx_hot_close(&enclave->ocalls);
	}
	/* The enclave's destructors may still look at the queue. */
	status = __real_sgx_destroy_enclave(id);
	if (enclave)
		nsgx_hot_release(enclave);
	return status;
}
