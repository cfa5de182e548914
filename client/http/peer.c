#include "client/http/peer.h"

#include <endian.h>
#include <errno.h>
#include <grp.h>
#include <limits.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <linux/sock_diag.h>

enum { PASSWD_BYTES = 16 << 10, MAX_ACL_ENTRIES = 1024 };

typedef union endpoint {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} endpoint;

/* ---- Who it is ---- */

static int identify_on_unix_socket(int fd, lt_peer *peer) {
    struct ucred credentials;
    socklen_t size = sizeof credentials, group_bytes = 0;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size) < 0)
        return -errno;
    getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, NULL, &group_bytes); /* fails, but gives the size */
    if (!(peer->groups = malloc(sizeof(gid_t) + group_bytes)))
        return -ENOMEM;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, peer->groups + 1, &group_bytes) < 0)
        return -errno;
    peer->is_local = true;
    peer->uid = credentials.uid;
    peer->groups[0] = credentials.gid;
    peer->group_count = 1 + group_bytes / sizeof(gid_t);
    return 0;
}

static void put_endpoint(const endpoint *from, uint32_t address[4], uint16_t *port) {
    bool is_v4 = from->any.sa_family == AF_INET;
    *port = is_v4 ? from->v4.sin_port : from->v6.sin6_port;
    if (is_v4)
        address[0] = from->v4.sin_addr.s_addr;
    else
        memcpy(address, &from->v6.sin6_addr, sizeof from->v6.sin6_addr);
}

/* The owner of the TCP socket that is connected from `source` to `target`. -ENOENT if this host has none. */
static int find_owner(const endpoint *source, const endpoint *target, uid_t *uid) {
    struct {
        struct nlmsghdr head;
        struct inet_diag_req_v2 body;
    } question = {{.nlmsg_len = sizeof question, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
                  {.sdiag_family = (uint8_t)source->any.sa_family,
                   .sdiag_protocol = IPPROTO_TCP,
                   .id.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
    put_endpoint(source, question.body.id.idiag_src, &question.body.id.idiag_sport);
    put_endpoint(target, question.body.id.idiag_dst, &question.body.id.idiag_dport);
    struct {
        struct nlmsghdr head;
        union {
            struct inet_diag_msg found;
            struct nlmsgerr failure;
        };
    } answer = {0};
    int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (fd < 0)
        return -errno;
    int status = send(fd, &question, sizeof question, 0) < 0 || recv(fd, &answer, sizeof answer, 0) < 0 ? -errno : 0;
    close(fd);
    if (status < 0)
        return status;
    if (answer.head.nlmsg_type != SOCK_DIAG_BY_FAMILY)
        return answer.head.nlmsg_type == NLMSG_ERROR && answer.failure.error < 0 ? answer.failure.error : -EPROTO;
    /* Without such a connection the kernel names a listener on that port, if there is one. */
    if (answer.found.idiag_state == TCP_LISTEN)
        return -ENOENT;
    /* A socket that its owner has closed has no inode, and passes for root's. */
    *uid = answer.found.idiag_uid;
    return answer.found.idiag_inode ? 0 : -ECONNRESET;
}

/* Finds the user's name, and the groups unless they are known. A uid without an entry has no groups. */
static int look_up_user(lt_peer *peer) {
    snprintf(peer->user_name, sizeof peer->user_name, "%u", (unsigned)peer->uid);
    struct passwd entry, *found;
    char strings[PASSWD_BYTES];
    if (getpwuid_r(peer->uid, &entry, strings, sizeof strings, &found) != 0 || !found)
        return 0;
    snprintf(peer->user_name, sizeof peer->user_name, "%s", entry.pw_name);
    if (peer->groups)
        return 0;
    for (int count = 32;;) {
        free(peer->groups);
        if (!(peer->groups = calloc(count, sizeof(gid_t))))
            return -ENOMEM;
        int room = count;
        if (getgrouplist(entry.pw_name, entry.pw_gid, peer->groups, &count) >= 0) {
            peer->group_count = count;
            return 0;
        }
        if (count <= room)
            return -ENOMEM;
    }
}

static bool is_loopback(const char *address) {
    return !strncmp(address, "127.", 4) || !strncmp(address, "::ffff:127.", 11) || !strcmp(address, "::1");
}

int lt_peer_identify(int fd, lt_peer *peer) {
    *peer = (lt_peer){0};
    endpoint own = {0}, other = {0};
    socklen_t own_size = sizeof own, other_size = sizeof other;
    if (getsockname(fd, &own.any, &own_size) < 0)
        return -errno;
    if (own.any.sa_family == AF_UNIX) {
        int status = identify_on_unix_socket(fd, peer);
        return status < 0 ? status : look_up_user(peer);
    }
    if (getpeername(fd, &other.any, &other_size) < 0)
        return -errno;
    if (getnameinfo(&other.any, other_size, peer->address, sizeof peer->address, NULL, 0, NI_NUMERICHOST) != 0)
        return -EAFNOSUPPORT;
    int status = find_owner(&other, &own, &peer->uid);
    if (status < 0)
        return status == -ENOENT && !is_loopback(peer->address) ? 0 : status;
    peer->is_local = true;
    return look_up_user(peer);
}

void lt_peer_release(lt_peer *peer) {
    free(peer->groups);
    *peer = (lt_peer){0};
}

/* ---- What it may open ---- */

static bool is_in_group(const lt_peer *peer, gid_t group) {
    for (size_t i = 0; i < peer->group_count; i++)
        if (peer->groups[i] == group)
            return true;
    return false;
}

/* The check of acl(5). `wanted` is ACL_WRITE or ACL_EXECUTE. With an ACL, the mode's group bits are its mask. */
static int check_access(const lt_peer *peer, const char *path, unsigned wanted) {
    struct stat file;
    if (stat(path, &file) < 0)
        return -errno;
    if (peer->uid == 0)
        return 0;
    if (peer->uid == file.st_uid)
        return file.st_mode >> 6 & wanted ? 0 : -EACCES;
    struct {
        struct posix_acl_xattr_header head;
        struct posix_acl_xattr_entry entries[MAX_ACL_ENTRIES];
    } acl = {.entries = {{htole16(ACL_GROUP_OBJ), htole16(wanted), 0}}}; /* what a file without an ACL comes to */
    ssize_t size = getxattr(path, "system.posix_acl_access", &acl, sizeof acl);
    if (size < 0 && errno != ENODATA && errno != ENOTSUP)
        return -errno;
    size_t count = size > 0 ? ((size_t)size - sizeof acl.head) / sizeof *acl.entries : 1;
    bool has_group = false;
    for (size_t i = 0; i < count; i++) { /* users come before groups */
        unsigned tag = le16toh(acl.entries[i].e_tag), id = le32toh(acl.entries[i].e_id);
        bool grants = le16toh(acl.entries[i].e_perm) & file.st_mode >> 3 & wanted;
        if (tag == ACL_USER && id == peer->uid)
            return grants ? 0 : -EACCES;
        if ((tag == ACL_GROUP_OBJ && is_in_group(peer, file.st_gid)) || (tag == ACL_GROUP && is_in_group(peer, id))) {
            if (grants)
                return 0;
            has_group = true;
        }
    }
    return !has_group && file.st_mode & wanted ? 0 : -EACCES;
}

int lt_peer_may_connect(const lt_peer *peer, const char *path) {
    char real[PATH_MAX];
    if (!realpath(path, real))
        return -errno;
    int status = check_access(peer, real, ACL_WRITE);
    for (char *slash; status == 0 && (slash = strrchr(real, '/')) != real;) {
        *slash = '\0';
        status = check_access(peer, real, ACL_EXECUTE);
    }
    return status;
}
