/*
 * service ENCLAVE: a daemon that takes on the things that ordinary services hold. It answers one
 * line for each connection to port 7000, with a number. A failure is -1.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <mqueue.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/pidfd.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <syslog.h>
#include <unistd.h>

#include "host.h"
#include "probe.h"

#define PAGE_LONGS (4096 / sizeof(long))
/* Where Linux 6.12 has its clock data in [vvar]. */
#define CLOCK_DATA 128

static struct enclave probe;
static long *memory, pages, written;
static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;
static int file, timer, watch;
static void *volatile clock_data;
static long *segment;
static int semaphores, queue;
static int living, ended; /* The pidfds of two children. */
static sem_t *named;
static sigset_t alarms;

/* Has the enclave write to page after page, so that each dump finds some that only it has changed. */
static void *keep_writing(void *unused)
{
	for (;; usleep(200000)) {
		pthread_mutex_lock(&writing);
		enclave_call(&probe, 1, PROBE_INCREMENT, memory + written++ % 64 * PAGE_LONGS + 1);
		pthread_mutex_unlock(&writing);
	}
	return unused;
}

static long fill_memory(long mebibytes, bool is_idle)
{
	pthread_t thread;

	pages = mebibytes << 8;
	memory = mmap(NULL, pages << 12, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	madvise(memory, pages << 12, MADV_NOHUGEPAGE);
	for (long page = 0; page < pages; page++)
		memory[page * PAGE_LONGS] = page + 1;
	return is_idle ? 0 : -pthread_create(&thread, NULL, keep_writing, NULL);
}

static long count_wrong_pages(void)
{
	long wrong = 0;

	pthread_mutex_lock(&writing);
	for (long page = 0; page < pages; page++)
		wrong += memory[page * PAGE_LONGS] != page + 1 ||
			 memory[page * PAGE_LONGS + 1] != (page < 64 ? (written + 63 - page) / 64 : 0);
	pthread_mutex_unlock(&writing);
	return wrong;
}

/* Returns 1 once it has read something from a descriptor this many times. */
static long await_events(int descriptor, int times)
{
	char events[256];

	while (times--)
		if (poll(&(struct pollfd){ descriptor, POLLIN, 0 }, 1, 20000) < 1 ||
		    read(descriptor, events, sizeof(events)) < 1)
			return 0;
	return 1;
}

static long read_clock(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	char line[512];

	while (!clock_data && fgets(line, sizeof(line), maps))
		if (strstr(line, "[vvar]"))
			clock_data = (char *)strtoul(line, NULL, 16) + CLOCK_DATA;
	fclose(maps);
	return enclave_call(&probe, 0, PROBE_READ_CLOCK, clock_data);
}

static long unix_socket(const char *path, bool serves)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int made = socket(AF_UNIX, SOCK_STREAM, 0);

	snprintf(address.sun_path, sizeof(address.sun_path), "%.100s", path);
	return serves ? bind(made, &address, sizeof(address)) : connect(made, &address, sizeof(address));
}

/* Adds one to a count in a segment, in a semaphore and in a queue's length. Gives it if they agree. */
static long count_in_system_v(void)
{
	struct msqid_ds state;

	if (semop(semaphores, &(struct sembuf){ .sem_op = 1 }, 1) || msgsnd(queue, &(long){ 1 }, 0, 0) ||
	    msgctl(queue, IPC_STAT, &state))
		return -1;
	++*segment;
	return *segment == semctl(semaphores, 0, GETVAL) && *segment == (long)state.msg_qnum ? *segment : -1;
}

static long use_system_v(void)
{
	segment = shmat(shmget(IPC_PRIVATE, 4096, 0600), NULL, 0);
	semaphores = semget(IPC_PRIVATE, 1, 0600);
	queue = msgget(IPC_PRIVATE, 0600);
	return count_in_system_v();
}

/* Posts through the mapping, and reads the value through the semaphore's name. */
static long count_in_semaphore(void)
{
	int by_name = open("/dev/shm/sem.service", O_RDONLY), value = -1;

	if (sem_post(named) || read(by_name, &value, sizeof(value)) < 0)
		return -1;
	close(by_name);
	return value;
}

/* Starts a POSIX timer and an interval timer. */
static long set_alarms(void)
{
	struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1 };
	timer_t posix;

	sigaddset(&alarms, SIGUSR1);
	sigaddset(&alarms, SIGALRM);
	return -(sigprocmask(SIG_BLOCK, &alarms, NULL) || timer_create(CLOCK_MONOTONIC, &event, &posix) ||
		 timer_settime(posix, 0, &(struct itimerspec){ { 0, 20000000 }, { 0, 20000000 } }, NULL) ||
		 setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 20000 }, { 0, 20000 } }, NULL));
}

/* Returns 1 once each has fired more often than its pending signals explain. */
static long await_alarms(void)
{
	int seen[2] = { 0 };

	for (int tries = 0; tries < 100 && (seen[0] < 4 || seen[1] < 4); tries++) {
		int signal = sigtimedwait(&alarms, NULL, &(struct timespec){ 0, 200000000 });

		seen[0] += signal == SIGUSR1;
		seen[1] += signal == SIGALRM;
	}
	return seen[0] >= 4 && seen[1] >= 4;
}

static long start_child(long flags)
{
	long child = syscall(SYS_clone, flags | SIGCHLD, 0, 0, 0, 0);

	if (!child)
		close_range(3, ~0U, 0);
	while (!child)
		pause();
	return child;
}

/* Returns whether a signal through a child's pidfd had this effect. */
static bool signal_child(int pidfd, int signal, int effect)
{
	siginfo_t change;

	return !pidfd_send_signal(pidfd, signal, NULL, 0) && !waitid(P_PIDFD, pidfd, &change, effect);
}

static long hold_pidfds(void)
{
	living = pidfd_open(start_child(0), 0);
	ended = pidfd_open(start_child(0), 0);
	return living >= 0 && signal_child(ended, SIGKILL, WEXITED) ? 0 : -1;
}

static long use_pidfds(void)
{
	return pidfd_send_signal(ended, 0, NULL, 0) && errno == ESRCH &&
	       signal_child(living, SIGSTOP, WSTOPPED) && signal_child(living, SIGCONT, WCONTINUED);
}

static long answer(const char *word, const char *argument)
{
	static const struct itimerspec period = { { 0, 20000000 }, { 0, 20000000 } };
	long number = atol(argument);

#define ON(name) if (!strcmp(word, name))
	ON("count") return enclave_call(&probe, 0, PROBE_COUNT, NULL);
	ON("fill") return fill_memory(number, false);
	ON("idle") return fill_memory(number, true);
	ON("pid") return getpid();
	ON("wrong-pages") return count_wrong_pages();
	ON("timer") return timerfd_settime(timer = timerfd_create(CLOCK_MONOTONIC, 0), 0, &period, NULL);
	ON("ticks") return await_events(timer, 3);
	ON("clock") return read_clock();
	ON("log") return syslog(LOG_INFO, "syslog-%s", argument), dprintf(1, "stdout-%s\n", argument) > 0;
	ON("open") return (file = open(argument, O_RDWR | O_CREAT, 0600)) < 0 ? -1 : 0;
	ON("put") return pwrite(file, &number, sizeof(number), 0) < 0 ? -1 : 0;
	ON("get") return pread(file, &number, sizeof(number), 0) < 1 ? -1 : number;
	ON("flock") return flock(file, LOCK_EX | LOCK_NB);
	ON("lockf") return lockf(file, F_TLOCK, 0);
	ON("deleted") return -posix_fallocate(file = open("/srv", O_TMPFILE | O_RDWR, 0600), 0, number << 20);
	ON("unnamed") return open(argument, O_TMPFILE | O_RDWR, 0600) < 0 ? -1 : 0;
	ON("append") return (file = open(argument, O_WRONLY | O_APPEND | O_CREAT, 0600)) < 0 ? -1 : 0;
	ON("watch") return inotify_add_watch(watch = inotify_init(), argument, IN_CREATE) < 0 ? -1 : 0;
	ON("events") return await_events(watch, 1);
	ON("connect") return unix_socket(argument, false);
	ON("serve") return unix_socket(argument, true);
	ON("read") return open(argument, O_RDONLY);
	ON("queue") return mq_open("/service", O_CREAT | O_RDWR, 0600, NULL);
	ON("child") return start_child(CLONE_NEWUTS);
	ON("pidfds") return hold_pidfds();
	ON("pidfds-work") return use_pidfds();
	ON("pidfd") return pidfd_open(number, 0);
	ON("thread-pidfd") return pidfd_open(gettid(), O_EXCL /* PIDFD_THREAD */);
	ON("alarms") return set_alarms();
	ON("signals") return await_alarms();
	ON("io_uring") return syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){ 0 }) < 0 ? -1 : 0;
	ON("semaphore") return sem_unlink("/service"), -((named = sem_open("/service", O_CREAT, 0600, 1)) == SEM_FAILED);
	ON("semaphore-next") return count_in_semaphore();
	ON("sysv") return use_system_v();
	ON("sysv-next") return count_in_system_v();
	return -1;
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(7000) };
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	if (argc != 2)
		errx(2, "usage: service ENCLAVE");
	enclave_load(&probe, argv[1]);
	if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) ||
	    bind(listener, &address, sizeof(address)) || listen(listener, 4))
		err(1, "cannot listen");
	for (;;) {
		FILE *client = fdopen(accept(listener, NULL, NULL), "r");
		char line[512], word[32] = "", argument[400] = "";

		if (!client)
			continue;
		if (fgets(line, sizeof(line), client) && sscanf(line, "%31s %399s", word, argument))
			dprintf(fileno(client), "%ld\n", answer(word, argument));
		fclose(client);
	}
}
