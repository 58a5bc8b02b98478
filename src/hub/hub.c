/* From a hub name to a snapshot: what to take from the hub, and what from the cache. */
#include "hub/hub.h"

#include "base/checked.h"
#include "base/context.h"
#include "base/map.h"
#include "base/path.h"
#include "container/safetensors.h"
#include "hub/cache.h"
#include "hub/remote.h"

enum { MAX_NAME_PART_BYTES = 96, USUAL_HEADER_BYTES = 64 << 10 };

typedef struct {
    const char *name;  /* as the caller gave it */
    const char *entry; /* in the cache */
    tsr_remote remote;
    tsr_hub_choose_fn *choose;
    void *arg;
    tsr_scope *lasting; /* for the stubs */
    tsr_table *stubs;
} fetch;

/* ---- Names ---------------------------------------------------------------------------------- */

/* What follows an owner's or a model's name, or NULL if `text` does not start with one. The hub
 * forbids "--", which is what lets the cache use it as a separator. */
static const char *after_part(const char *text)
{
    size_t length =
        strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-");
    bool valid = length > 0 && length <= MAX_NAME_PART_BYTES && !strchr(".-", text[0]) &&
                 !strchr(".-", text[length - 1]) && !memmem(text, length, "--", 2) &&
                 !memmem(text, length, "..", 2);
    return valid ? text + length : NULL;
}

bool tsr_hub_is_name(const char *source)
{
    const char *rest = after_part(source);
    rest = rest && *rest == '/' ? after_part(rest + 1) : NULL;
    return rest && (!*rest || (*rest == '@' && tsr_cache_is_path(rest + 1)));
}

const tsr_hub_file *tsr_hub_find(const tsr_hub_files *files, const char *path)
{
    TSR_EACH(const tsr_hub_file, file, files)
        if (tsr_equal(file->path, path))
            return file;
    return NULL;
}

/* ---- From the cache alone ------------------------------------------------------------------- */

/* The snapshot that the name stands for, as far as is known, or NULL if it is not cached. */
static const char *cached_snapshot(tsr_scope *sc, const fetch *f)
{
    const char *commit =
        f->remote.commit ? f->remote.commit : tsr_cache_ref(sc, f->entry, f->remote.revision);
    const char *snapshot = commit ? tsr_cache_snapshot(sc, f->entry, commit) : NULL;
    return snapshot && tsr_path_is_folder(snapshot) ? snapshot : NULL;
}

/* What keeps a snapshot from being used as it is, or NULL. The chooser sees only what is there,
 * since transformers, for one, leaves out files that we would like but can do without. */
static const char *shortfall(tsr_scope *sc, const fetch *f, const char *snapshot)
{
    tsr_scope *quiet = tsr_scope_muted(sc);
    tsr_hub_files files = {0};
    tsr_hub_wishes wanted = {0};
    tsr_strings missing = {0};
    if (!tsr_cache_list(quiet, snapshot, &files) ||
        !f->choose(quiet, f->arg, snapshot, &files, &wanted))
        return tsr_context_error(tsr_scope_context(quiet))->message;
    TSR_EACH(const tsr_hub_wish, wish, &wanted)
        if (!tsr_hub_find(&files, wish->path))
            TSR_PUSH(sc, &missing, wish->path);
    return missing.count ? tsr_format(sc, "it lacks %s", tsr_join_some(sc, &missing)) : NULL;
}

static const char *fetch_offline(tsr_scope *sc, const fetch *f)
{
    const tsr_hub_settings *settings = f->remote.settings;
    const char *snapshot = cached_snapshot(sc, f);
    const char *problem = snapshot ? shortfall(sc, f, snapshot) : NULL;
    if (!snapshot)
        tsr_fail(sc, "not-found", f->name,
                 "there is no such local file or folder, nor such a model in %s, and %s forbids "
                 "downloads" TSR_FIX "check the path or name, or unset %s",
                 settings->cache, settings->offline, settings->offline);
    else if (problem)
        tsr_fail(sc, "not-downloaded", f->name,
                 "%s forbids downloads, and the cached copy will not do: %s" TSR_FIX "unset %s",
                 settings->offline, problem, settings->offline);
    return problem ? NULL : snapshot;
}

/* The cached copy, if it can stand in for a hub that would not answer. */
static const char *fall_back(tsr_scope *sc, const fetch *f)
{
    const tsr_refusal *refusal = &f->remote.refusal;
    const char *snapshot = cached_snapshot(sc, f);
    if (!snapshot || !refusal->code || tsr_equal(refusal->code, "hub-revision") ||
        shortfall(sc, f, snapshot))
        return NULL;
    tsr_warn(sc, "hub-cached", f->name,
             "using what is cached of commit %.7s, which may be out of date: %s" TSR_FIX
             "set HF_HUB_OFFLINE=1 to use the cache without asking the hub",
             tsr_path_name(snapshot),
             tsr_equal(refusal->code, "not-found") ? "the hub no longer shows this model"
                                                   : refusal->message);
    return snapshot;
}

/* ---- From the hub --------------------------------------------------------------------------- */

/* Finds the commit and its files. `*fresh` is their tree, unless the cache had it. */
static bool look_up(tsr_scope *sc, fetch *f, tsr_hub_files *files, tsr_json **fresh)
{
    if (!f->remote.commit && !tsr_remote_resolve(sc, &f->remote))
        return false;
    const tsr_json *stored = tsr_cache_tree(sc, f->entry, f->remote.commit);
    if (stored && !tsr_tree_files(sc, stored, files))
        return true;
    *fresh = tsr_remote_tree(sc, &f->remote);
    return *fresh && !tsr_tree_files(sc, *fresh, files);
}

/* Python's clients never look at a cached file again, and people do edit a config in place. So a
 * small file is left as it is, while a large one of the wrong size is taken for damaged. */
static bool is_cached(tsr_scope *sc, const fetch *f, const char *snapshot, const tsr_hub_file *file)
{
    const char *path = tsr_path_join(sc, snapshot, file->path);
    uint64_t size;
    bool present = tsr_cache_has(path, &size);
    if (!present || size == file->size)
        return present;
    bool keep = size > 0 && tsr_cache_is_hash(file->blob, TSR_SHA1_DIGITS);
    tsr_warn(sc, "hub-modified", f->name,
             "the cached %s has %" PRIu64 " bytes, but the hub's has %" PRIu64 "; %s" TSR_FIX "%s",
             file->path, size, file->size, keep ? "using it as it is" : "taking the hub's",
             keep ? tsr_format(sc, "for the hub's, delete %s", tsr_shell_word(sc, path)) : "");
    return keep;
}

static bool has_blob(tsr_scope *sc, const fetch *f, const tsr_hub_file *file)
{
    uint64_t size;
    return tsr_cache_has(tsr_cache_blob(sc, f->entry, file->blob), &size) && size == file->size;
}

static bool download(tsr_scope *sc, fetch *f, const tsr_hub_file *file, uint64_t bytes_left)
{
    if (!tsr_cache_lock(sc, f->entry, file))
        return false;
    /* It may be there from another commit, or from the program that held the lock. */
    bool ok = has_blob(sc, f, file)
                  ? tsr_progress_advance(sc, file->size)
                  : tsr_remote_download(sc, &f->remote, f->entry, file, bytes_left);
    return ok && tsr_cache_link(sc, f->entry, f->remote.commit, file);
}

static bool download_all(tsr_scope *sc, fetch *f, const tsr_hub_files *files)
{
    uint64_t total_bytes = 0, new_bytes = 0;
    TSR_EACH(const tsr_hub_file, file, files) {
        uint64_t have = file->size;
        if (!has_blob(sc, f, file))
            tsr_cache_has(tsr_cache_partial(sc, f->entry, file->blob), &have);
        total_bytes = tsr_add(total_bytes, file->size);
        new_bytes = tsr_add(new_bytes, file->size - tsr_min(have, file->size));
    }
    if (!tsr_cache_prepare(sc, f->entry, new_bytes))
        return false;
    tsr_progress_start(sc, "downloading", total_bytes);
    tsr_scope *brief = tsr_scope_child(sc);
    TSR_EACH(const tsr_hub_file, file, files) {
        if (!download(brief, f, file, total_bytes))
            return false;
        total_bytes -= file->size;
        tsr_scope_free(brief); /* and with it the lock */
    }
    return true;
}

/* Makes a stub of each file, or adds it to `missing` if it turns out not to be safetensors. */
static bool skim_all(tsr_scope *sc, fetch *f, const char *snapshot, const tsr_hub_files *files,
                     tsr_hub_files *missing)
{
    tsr_scope *lasting = f->lasting;
    tsr_progress_start(sc, "downloading", files->count * USUAL_HEADER_BYTES);
    TSR_EACH(const tsr_hub_file, file, files) {
        tsr_buffer head = {0};
        if (!tsr_remote_peek(lasting, &f->remote, file, USUAL_HEADER_BYTES, &head) ||
            !tsr_progress_advance(sc, USUAL_HEADER_BYTES))
            return false;
        if (!tsr_safetensors_recognise(tsr_buffer_bytes(&head))) {
            TSR_PUSH(sc, missing, *file);
            continue;
        }
        uint64_t size = tsr_safetensors_header_bytes(tsr_buffer_bytes(&head));
        if (!tsr_remote_peek(lasting, &f->remote, file, size, &head))
            return false;
        const char *path = tsr_path_join(lasting, snapshot, file->path);
        const tsr_file *stub = tsr_file_stub(lasting, path, file->size, tsr_buffer_bytes(&head));
        tsr_table_add(lasting, f->stubs, path, tsr_tensor_of_file(lasting, stub));
    }
    return true;
}

/* Gets what the chooser asks for, until it asks for nothing new. */
static bool fill(tsr_scope *sc, fetch *f, const char *snapshot, const tsr_hub_files *files)
{
    tsr_map asked = {0};
    for (;;) {
        tsr_hub_wishes wanted = {0};
        tsr_hub_files missing = {0}, skimmed = {0};
        if (!f->choose(sc, f->arg, snapshot, files, &wanted))
            return false;
        size_t asked_before = asked.count;
        TSR_EACH(const tsr_hub_wish, wish, &wanted) {
            if (!tsr_map_enter(sc, &asked, tsr_bytes_of(wish->path)))
                continue;
            const tsr_hub_file *file = tsr_hub_find(files, wish->path);
            if (!file)
                return tsr_fail(sc, "not-found", f->name,
                                "the model needs \"%s\", which is not in its repository",
                                wish->path);
            if (is_cached(sc, f, snapshot, file))
                continue;
            if (wish->header_will_do && !has_blob(sc, f, file))
                TSR_PUSH(sc, &skimmed, *file);
            else
                TSR_PUSH(sc, &missing, *file);
        }
        if (asked.count == asked_before)
            return true;
        if ((skimmed.count && !skim_all(sc, f, snapshot, &skimmed, &missing)) ||
            (missing.count && !download_all(sc, f, &missing)))
            return false;
    }
}

static const char *give_up(tsr_scope *sc, const fetch *f)
{
    const tsr_refusal *refusal = &f->remote.refusal;
    bool maybe_path = tsr_equal(refusal->code, "network") && !tsr_path_exists(f->entry);
    if (refusal->code)
        tsr_fail(sc, refusal->code, f->name, "%s%s" TSR_FIX "%s",
                 maybe_path ? "there is no such local file or folder, and Tonsor " : "",
                 refusal->message, refusal->fix);
    return NULL;
}

static const char *fetch_online(tsr_scope *sc, fetch *f)
{
    tsr_remote *remote = &f->remote;
    tsr_hub_files files;
    tsr_json *fresh = NULL;
    /* Nobody should wait through retries for what is on the disk already. */
    for (remote->hasty = cached_snapshot(sc, f) != NULL; !look_up(sc, f, &files, &fresh);
         remote->hasty = false) {
        const char *cached = fall_back(sc, f);
        if (cached || !remote->hasty || !remote->refusal.transient)
            return cached ? cached : give_up(sc, f);
    }
    remote->hasty = false;
    remote->refusal = (tsr_refusal){0};

    const char *snapshot = tsr_cache_snapshot(sc, f->entry, remote->commit);
    if (!fill(sc, f, snapshot, &files) || !tsr_folder_make(sc, snapshot)) {
        /* A commit whose tree is cached gets this far even with the network down. */
        bool unreached = !fresh && tsr_equal(remote->revision, remote->commit);
        const char *cached = unreached && remote->refusal.transient ? fall_back(sc, f) : NULL;
        return cached ? cached : give_up(sc, f);
    }
    if (fresh)
        tsr_cache_set_tree(sc, f->entry, remote->commit, fresh);
    /* The ref moves last, and only to a whole model, so that the old commit stays usable offline.
     */
    if (!f->stubs->count)
        tsr_cache_set_ref(sc, f->entry, remote->revision, remote->commit);
    return snapshot;
}

static const char *fetch_either_way(tsr_scope *sc, fetch *f)
{
    tsr_hub_settings *settings = TSR_NEW(sc, tsr_hub_settings);
    if (!tsr_hub_settings_read(sc, settings))
        return NULL;
    const char *at = strchr(f->name, '@');
    f->remote = (tsr_remote){.settings = settings,
                             .repository = tsr_substring(sc, f->name, strcspn(f->name, "@")),
                             .revision = at ? at + 1 : "main"};
    f->entry = tsr_cache_entry(sc, settings->cache, f->remote.repository);
    if (settings->offline)
        return fetch_offline(sc, f);
    f->remote.http = tsr_http_open(sc, settings);
    return f->remote.http ? fetch_online(sc, f) : NULL;
}

const char *tsr_hub_fetch(tsr_scope *sc, const char *name, tsr_hub_choose_fn *choose, void *arg,
                          tsr_table *stubs)
{
    if (!tsr_hub_is_name(name)) {
        tsr_fail(sc, "not-found", name,
                 "expected a hub name, such as org/name or org/name@revision");
        return NULL;
    }
    tsr_scope *brief = tsr_scope_child(sc);
    fetch f = {.name = name, .choose = choose, .arg = arg, .lasting = sc, .stubs = stubs};
    const char *snapshot = fetch_either_way(brief, &f);
    snapshot = snapshot ? tsr_format(sc, "%s", snapshot) : NULL;
    tsr_scope_free(brief);
    return snapshot;
}
