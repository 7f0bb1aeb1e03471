/* A random directed graph. A step searches breadth first from one node, and marks what it finds. */
#include "kind.h"

#define DEGREE 13
#define NODES_A_STEP 16

static struct node {
	uint64_t last_search;
	uint32_t visits, edges[DEGREE];
} *nodes;
static size_t count;

static uint32_t edge(size_t from, size_t i)
{
	return (mix(from * DEGREE + i + 1) >> 32) * count >> 32;
}

static bool is_right(size_t node)
{
	for (size_t i = 0; i < DEGREE; i++)
		if (nodes[node].edges[i] != edge(node, i))
			return false;
	return !nodes[node].last_search == !nodes[node].visits;
}

static void fill(void *heap, size_t bytes)
{
	nodes = heap;
	count = bytes / sizeof(*nodes);
	for (size_t node = 0; node < count; node++) {
		nodes[node].last_search = nodes[node].visits = 0;
		for (size_t i = 0; i < DEGREE; i++)
			nodes[node].edges[i] = edge(node, i);
	}
}

static bool discover(size_t node, uint64_t search)
{
	if (nodes[node].last_search == search)
		return false;
	nodes[node].last_search = search;
	nodes[node].visits++;
	return true;
}

static long step(uint64_t number)
{
	uint32_t queue[NODES_A_STEP] = { mix(number) % count };
	size_t found = discover(queue[0], number);

	for (size_t head = 0; head < found; head++) {
		const struct node *node = &nodes[queue[head]];

		if (!is_right(queue[head]))
			return -1;
		for (size_t i = 0; i < DEGREE && found < NODES_A_STEP; i++)
			if (discover(node->edges[i], number))
				queue[found++] = node->edges[i];
	}
	return found;
}

static long verify(void)
{
	long visits = 0;

	for (size_t node = 0; node < count; node++) {
		if (!is_right(node))
			return -1;
		visits += nodes[node].visits;
	}
	return visits;
}

const struct kind graph_search = { "graph-search", fill, step, verify };
