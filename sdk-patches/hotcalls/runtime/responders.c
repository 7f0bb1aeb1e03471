/*
 * HotCalls in the application: the responder threads, and when they are worth waking.
 *
 * A program with several bridges holds several copies of this text. The entry points are weak, so
 * the linker keeps one copy in use, and with it one list of enclaves and one budget of processors.
 */
#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define NSGX_HOT_ENTRY __attribute__((weak, visibility("hidden")))

/* How long to spin, in the measured time of one ordinary call. */
#define NSGX_HOT_CALLER_SPIN_FACTOR 4
#define NSGX_HOT_RESPONDER_SPIN_FACTOR 32
/* A responder that serves fewer calls before it sleeps again cost more than it saved. */
#define NSGX_HOT_WORTHWHILE 16
/* The longest rest after such a waste, in the time that an idle responder spins. */
#define NSGX_HOT_LONGEST_REST 64
/* Interrupts a responder's system call. Occlum uses SIGRTMAX itself. */
#define NSGX_HOT_SIGNAL (SIGRTMAX - 1)

struct nsgx_hot_ocall_table {
	size_t count;
	nsgx_hot_function functions[];
};

/* One EDL file. */
struct nsgx_hot_bridge {
	int ecall_count;
	const unsigned char *listed_ecalls;
	const unsigned char *listed_ocalls;
	const void *ocalls; /* For the SDK: each goes through nsgx_hot_ordinary_ocall. */
	const struct nsgx_hot_ocall_table *program_ocalls;
};

enum nsgx_hot_orders { NSGX_HOT_SLEEP, NSGX_HOT_BEGIN, NSGX_HOT_ON_DUTY, NSGX_HOT_END };

struct nsgx_hot_responder {
	struct nsgx_hot_pool *pool;
	struct nsgx_hot_slot *slot;
	pthread_t thread;
	int started;
	uint64_t orders; /* It sleeps on this word. */
};

/* The responders for one direction. */
struct nsgx_hot_pool {
	struct nsgx_hot_enclave *enclave;
	pthread_mutex_t lock; /* Starting, waking and ending threads. */
	uint64_t closed;
	int has_started; /* A thread, ever. */
	uint64_t last_call_ns;
	uint64_t rest_ns;
	uint64_t resting_until_ns;
	uint64_t yielding_until_ns; /* A free processor is the other direction's until then. */
	uint64_t served;            /* Its slots' calls, when they were last counted. */
	struct nsgx_hot_responder responders[NSGX_HOT_SLOTS];
};

/* A record is never freed, only used again, so that calls can search the list without a lock. */
struct nsgx_hot_enclave {
	struct nsgx_hot_enclave *next;
	uint64_t references; /* 0 if the record is spare. Each listed record has one. */
	uint64_t listed_id;  /* 0 once the enclave is destroyed. */
	/* All from here on is cleared for the next enclave. */
	struct nsgx_hot_queue queue;
	sgx_enclave_id_t id;
	const struct nsgx_hot_bridge *bridge;
	uint64_t idle_ns; /* How long an idle responder spins. 0 until the enclave has the queue. */
	uint64_t served_ns; /* When a responder was last seen to have had work. */
	uint64_t taken[NSGX_HOT_SLOTS];
	struct nsgx_hot_pool ecalls, ocalls;
};

sgx_status_t nsgx_hot_ecall(struct nsgx_hot_bridge *, sgx_enclave_id_t, int, void *) NSGX_HOT_ENTRY;
sgx_status_t nsgx_hot_ordinary_ocall(const struct nsgx_hot_bridge *, size_t, void *) NSGX_HOT_ENTRY;
sgx_status_t nsgx_hot_wait(void *slot) NSGX_HOT_ENTRY;
sgx_status_t __wrap_sgx_destroy_enclave(sgx_enclave_id_t id) NSGX_HOT_ENTRY;
/* Undefined unless the link has --wrap=sgx_destroy_enclave. */
sgx_status_t __real_sgx_destroy_enclave(sgx_enclave_id_t id);

/* A spinning responder needs a processor beside its caller's, so half of them may spin. */
static int nsgx_hot_budget;
static int nsgx_hot_spinning;
static int nsgx_hot_can_interrupt;
/* The enclave that this thread is in, or serves. */
static __thread struct nsgx_hot_enclave *nsgx_hot_current;

static uint64_t nsgx_hot_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static long nsgx_hot_futex(uint64_t *word, int operation, int value)
{
	return syscall(SYS_futex, word, operation | FUTEX_PRIVATE_FLAG, value, NULL, NULL, 0);
}

static int nsgx_hot_count_spinning(int change)
{
	return __atomic_add_fetch(&nsgx_hot_spinning, change, __ATOMIC_RELAXED);
}

static void nsgx_hot_release(struct nsgx_hot_enclave *enclave)
{
	__atomic_sub_fetch(&enclave->references, 1, __ATOMIC_RELEASE);
}

static sgx_status_t nsgx_hot_control(struct nsgx_hot_enclave *enclave, uint64_t operation,
				     uint64_t operand)
{
	struct nsgx_hot_control control = { NSGX_HOT_VERSION, operation, operand };

	return sgx_ecall(enclave->id, enclave->bridge->ecall_count, enclave->bridge->ocalls, &control);
}

static sgx_status_t nsgx_hot_run_ocall(const void *context, uint64_t index, void *arguments)
{
	const struct nsgx_hot_bridge *bridge = context;

	if (index >= bridge->program_ocalls->count)
		return SGX_ERROR_INVALID_FUNCTION;
	return bridge->program_ocalls->functions[index](arguments);
}

/* Serves until the slot has been idle for a while. */
static void nsgx_hot_shift(struct nsgx_hot_responder *responder)
{
	struct nsgx_hot_pool *pool = responder->pool;
	struct nsgx_hot_enclave *enclave = pool->enclave;
	struct nsgx_hot_slot *slot = responder->slot;
	sgx_status_t status = SGX_SUCCESS;

	do {
		if (pool == &enclave->ocalls)
			nsgx_hot_serve(slot, enclave->queue.responder_spins, nsgx_hot_run_ocall,
				       enclave->bridge);
		else
			status = nsgx_hot_control(enclave, NSGX_HOT_SERVE,
						  (uint64_t)(responder - pool->responders));
		if (status != SGX_SUCCESS) {
			/* No TCS to spare, or the enclave is gone. A call in progress has failed with it. */
			nsgx_hot_store(&pool->closed, 1);
			if (nsgx_hot_running(slot)) {
				nsgx_hot_store(&slot->status, status);
				nsgx_hot_store(&slot->state, NSGX_HOT_ASLEEP);
			}
		}
		nsgx_hot_futex(&slot->state, FUTEX_WAKE, 1);
	} while (nsgx_hot_load(&slot->state) != NSGX_HOT_ASLEEP && !nsgx_hot_load(&pool->closed));
	nsgx_hot_change(&slot->state, NSGX_HOT_READY, NSGX_HOT_ASLEEP);
}

/* Backs off while waking responders does not pay, as when every processor is busy. */
static void nsgx_hot_judge_shift(struct nsgx_hot_pool *pool, uint64_t served)
{
	uint64_t idle_ns = nsgx_hot_load(&pool->enclave->idle_ns);
	uint64_t rest_ns = served >= NSGX_HOT_WORTHWHILE ? 0 : 2 * nsgx_hot_load(&pool->rest_ns) + idle_ns;

	if (rest_ns > NSGX_HOT_LONGEST_REST * idle_ns)
		rest_ns = NSGX_HOT_LONGEST_REST * idle_ns;
	nsgx_hot_store(&pool->rest_ns, rest_ns);
	nsgx_hot_store(&pool->resting_until_ns, nsgx_hot_now() + rest_ns);
}

static void *nsgx_hot_responder_main(void *argument)
{
	struct nsgx_hot_responder *responder = argument;
	struct nsgx_hot_pool *pool = responder->pool;

	pthread_setname_np(pthread_self(), "hotcalls");
	nsgx_hot_current = pool->enclave;
	while (nsgx_hot_load(&responder->orders) != NSGX_HOT_END) {
		uint64_t served = nsgx_hot_load(&responder->slot->served);

		if (!nsgx_hot_change(&responder->orders, NSGX_HOT_BEGIN, NSGX_HOT_ON_DUTY)) {
			nsgx_hot_futex(&responder->orders, FUTEX_WAIT, NSGX_HOT_SLEEP);
			continue;
		}
		nsgx_hot_shift(responder);
		nsgx_hot_judge_shift(pool, nsgx_hot_load(&responder->slot->served) - served);
		nsgx_hot_count_spinning(-1);
		nsgx_hot_change(&responder->orders, NSGX_HOT_ON_DUTY, NSGX_HOT_SLEEP);
	}
	nsgx_hot_release(pool->enclave);
	return NULL;
}

/*
 * The program's signals go to its own threads. Those that a call causes itself stay open, but a
 * program that blocks SIGPIPE wants EPIPE instead.
 */
static int nsgx_hot_start(struct nsgx_hot_responder *responder)
{
	const int own[] = { SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, NSGX_HOT_SIGNAL };
	struct nsgx_hot_enclave *enclave = responder->pool->enclave;
	sigset_t blocked, before;

	sigfillset(&blocked);
	for (size_t i = 0; i < sizeof(own) / sizeof(own[0]); i++)
		sigdelset(&blocked, own[i]);
	pthread_sigmask(SIG_SETMASK, NULL, &before);
	if (!sigismember(&before, SIGPIPE))
		sigdelset(&blocked, SIGPIPE);
	__atomic_add_fetch(&enclave->references, 1, __ATOMIC_RELAXED);
	pthread_sigmask(SIG_SETMASK, &blocked, NULL);
	responder->started = !pthread_create(&responder->thread, NULL, nsgx_hot_responder_main, responder);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (!responder->started)
		nsgx_hot_release(enclave);
	responder->pool->has_started |= responder->started;
	return responder->started;
}

/* Wakes a responder if it is asleep. The pool is locked. */
static int nsgx_hot_wake(struct nsgx_hot_responder *responder)
{
	if (!nsgx_hot_change(&responder->orders, NSGX_HOT_SLEEP, NSGX_HOT_BEGIN))
		return 0;
	nsgx_hot_count_spinning(1);
	if (responder->started) {
		nsgx_hot_futex(&responder->orders, FUTEX_WAKE, 1);
	} else if (!nsgx_hot_start(responder)) {
		nsgx_hot_count_spinning(-1);
		nsgx_hot_store(&responder->orders, NSGX_HOT_SLEEP);
	}
	return 1;
}

/* Sends an idle responder to sleep, or the caller of a call that has not ended. */
static void nsgx_hot_stop_spinning(struct nsgx_hot_slot *slot)
{
	nsgx_hot_change(&slot->state, NSGX_HOT_READY, NSGX_HOT_ASLEEP);
	nsgx_hot_change(&slot->state, NSGX_HOT_RUNNING, NSGX_HOT_AWAITED);
}

/* Returns whether the pool has served a call since it was last counted. */
static int nsgx_hot_count_served(struct nsgx_hot_pool *pool)
{
	uint64_t served = 0;

	for (size_t i = 0; i < NSGX_HOT_SLOTS; i++)
		served += nsgx_hot_load(&pool->responders[i].slot->served);
	return __atomic_exchange_n(&pool->served, served, __ATOMIC_RELAXED) != served;
}

/*
 * Those that spin count their turns, since an enclave may have no clock. Turns take far longer
 * where virtual processors share a real one, so a pool that needs their place goes by the time.
 */
static void nsgx_hot_dismiss_idle(struct nsgx_hot_pool *pool, uint64_t now)
{
	struct nsgx_hot_enclave *enclave = pool->enclave;
	struct nsgx_hot_pool *other = pool == &enclave->ecalls ? &enclave->ocalls : &enclave->ecalls;
	uint64_t idle_ns = nsgx_hot_load(&enclave->idle_ns);

	if (nsgx_hot_count_served(pool) + nsgx_hot_count_served(other)) {
		nsgx_hot_store(&enclave->served_ns, now);
	} else if (now > nsgx_hot_load(&enclave->served_ns) + idle_ns) {
		nsgx_hot_store(&enclave->served_ns, now);
		nsgx_hot_store(&other->yielding_until_ns, now + idle_ns);
		for (size_t i = 0; i < NSGX_HOT_SLOTS; i++) {
			nsgx_hot_stop_spinning(&enclave->queue.ecalls[i]);
			nsgx_hot_stop_spinning(&enclave->queue.ocalls[i]);
		}
	}
}

/* A listed call found no responder. One is woken only if such calls come often enough to keep it. */
static void nsgx_hot_missed(struct nsgx_hot_pool *pool)
{
	uint64_t now = nsgx_hot_now();
	uint64_t last = __atomic_exchange_n(&pool->last_call_ns, now, __ATOMIC_RELAXED);

	if (now - last >= nsgx_hot_load(&pool->enclave->idle_ns) ||
	    now < nsgx_hot_load(&pool->resting_until_ns) || now < nsgx_hot_load(&pool->yielding_until_ns))
		return;
	if (nsgx_hot_count_spinning(0) >= nsgx_hot_budget) {
		nsgx_hot_dismiss_idle(pool, now);
		return;
	}
	if (pthread_mutex_trylock(&pool->lock))
		return;
	nsgx_hot_store(&pool->enclave->served_ns, now);
	for (size_t i = 0; i < NSGX_HOT_SLOTS && !nsgx_hot_load(&pool->closed); i++)
		if (nsgx_hot_wake(&pool->responders[i]))
			break;
	pthread_mutex_unlock(&pool->lock);
}

/* Ends the responders for good, and waits for those not in a call. Returns whether there ever was one. */
static int nsgx_hot_close(struct nsgx_hot_pool *pool)
{
	int has_started;

	pthread_mutex_lock(&pool->lock);
	has_started = pool->has_started;
	nsgx_hot_store(&pool->closed, 1);
	for (size_t i = 0; i < NSGX_HOT_SLOTS; i++) {
		struct nsgx_hot_responder *responder = &pool->responders[i];

		if (__atomic_exchange_n(&responder->orders, NSGX_HOT_END, __ATOMIC_SEQ_CST) == NSGX_HOT_BEGIN)
			nsgx_hot_count_spinning(-1);
		nsgx_hot_futex(&responder->orders, FUTEX_WAKE, 1);
		while (responder->started) {
			if (nsgx_hot_running(responder->slot)) {
				pthread_detach(responder->thread);
				responder->started = 0;
			} else if (!pthread_tryjoin_np(responder->thread, NULL)) {
				responder->started = 0;
			} else {
				nsgx_hot_change(&responder->slot->state, NSGX_HOT_READY, NSGX_HOT_ASLEEP);
				usleep(100);
			}
		}
	}
	pthread_mutex_unlock(&pool->lock);
	return has_started;
}

/*
 * Sleeps until a long call ends. Its responder is not counted meanwhile, so that another can serve
 * the other threads. A signal that would have interrupted the call is passed on to it.
 */
sgx_status_t nsgx_hot_wait(void *argument)
{
	struct nsgx_hot_slot *slot = argument;
	struct nsgx_hot_enclave *enclave = nsgx_hot_current;
	int error = errno;

	nsgx_hot_count_spinning(-1);
	nsgx_hot_change(&slot->state, NSGX_HOT_RUNNING, NSGX_HOT_AWAITED);
	while (nsgx_hot_load(&slot->state) == NSGX_HOT_AWAITED) {
		if (!nsgx_hot_futex(&slot->state, FUTEX_WAIT, NSGX_HOT_AWAITED) || errno != EINTR ||
		    !enclave || !nsgx_hot_can_interrupt)
			continue;
		pthread_mutex_lock(&enclave->ocalls.lock);
		for (size_t i = 0; i < NSGX_HOT_SLOTS; i++) {
			struct nsgx_hot_responder *responder = &enclave->ocalls.responders[i];

			if (responder->slot == slot && responder->started && nsgx_hot_running(slot))
				pthread_kill(responder->thread, NSGX_HOT_SIGNAL);
		}
		pthread_mutex_unlock(&enclave->ocalls.lock);
	}
	nsgx_hot_count_spinning(1);
	errno = error;
	return SGX_SUCCESS;
}
