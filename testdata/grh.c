// Preloaded into librdmacm's datagram programs so that they run on RoCE.
//
// rsocket makes an address handle to its own port from a LID alone. RoCE has no
// LIDs and refuses that, so this gives such a handle the GID in $GRH_GID.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	__typeof__(&ibv_create_ah) next = dlvsym(RTLD_NEXT, "ibv_create_ah", "IBVERBS_1.1");
	struct ibv_ah_attr routed = *attr;
	union ibv_gid entry;

	if (attr->is_global || inet_pton(AF_INET6, getenv("GRH_GID"), &routed.grh.dgid) != 1)
		return next(pd, attr);
	routed.is_global = 1;
	routed.grh.hop_limit = 64;
	while (!ibv_query_gid(pd->context, attr->port_num, routed.grh.sgid_index, &entry) &&
	       memcmp(&entry, &routed.grh.dgid, sizeof entry) && routed.grh.sgid_index < 255)
		routed.grh.sgid_index++;
	return next(pd, &routed);
}
