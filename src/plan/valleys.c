#include "plan/valleys.h"

#include <string.h>

#define WALL UINT64_MAX
#define NO_VALLEY UINT32_MAX
#define FAILURES_PER_RESTART 40
#define FIRST_WEIGHT 16

typedef struct interval {
    uint32_t lower, upper;
} interval;

typedef struct change {
    uint64_t *where, before;
} change;

typedef struct choice {
    size_t trail_count;
    uint32_t unplaced_count;
    interval valley;
    uint32_t section; /* NO_VALLEY if the valley is to be filled in */
    uint32_t first_option, option_count, next;
    interval touched; /* by the branch that is being tried */
    interval blamed;  /* for the branches that have failed */
} choice;

typedef struct search {
    berth_job *job;
    berth_packing *packing;
    berth_box *boxes;

    /* What the trail restores. By section: */
    uint64_t *floor, *rest; /* the units that are still to be placed */
    uint64_t *crossing;     /* the unplaced boxes that lie in it and in the one before */
    /* By box: */
    uint64_t *low;    /* the highest floor under it; WALL once it is placed */
    uint64_t *banned; /* the height at which it may not rest, plus 1 */
    BERTH_ARRAY(change) trail;
    uint32_t *unplaced, *place_of, unplaced_count;
    BERTH_ARRAY(choice) choices;
    BERTH_ARRAY(berth_keyed) options;

    uint32_t *members, *first_member; /* the boxes in each section */
    uint32_t *witness;                /* a member that was last seen low enough */
    uint32_t *valley_of, *option_changes;
    uint64_t *weight; /* by section: it grows with each failure there, and fades at a restart */
    uint64_t *preference, snugness;
} search;

static void set(search *s, uint64_t *where, uint64_t value)
{
    s->trail.items[s->trail.count++] = (change){where, *where};
    *where = value;
}

static void undo(search *s, size_t trail_count, uint32_t unplaced_count)
{
    while (s->trail.count > trail_count) {
        const change *last = &s->trail.items[--s->trail.count];
        *last->where = last->before;
    }
    s->unplaced_count = unplaced_count;
}

static interval around(interval a, interval b)
{
    return (interval){(uint32_t)berth_min(a.lower, b.lower), (uint32_t)berth_max(a.upper, b.upper)};
}

/* Where the box lies if it rests on a floor of this height, which is not above its pin. */
static uint64_t offset_on(const berth_box *box, uint64_t height)
{
    return box->pin != BERTH_UNPINNED ? box->pin : berth_align(height, box->alignment);
}

static bool can_start_by(const search *s, uint32_t box, uint64_t height)
{
    return berth_max(s->low[box], s->banned[box]) <= height;
}

/* The sections around one that has failed, as far as the first floor on each side that is too high
 * for its lowest box. */
static interval explain(search *s, uint32_t section, uint64_t latest)
{
    interval reach = {section, section + 1};
    for (uint32_t m = s->first_member[section]; m < s->first_member[section + 1]; m++) {
        const berth_box *box = &s->boxes[s->members[m]];
        if (s->low[s->members[m]] != WALL) {
            reach = around(reach, (interval){box->lower, box->upper});
        }
    }
    interval cause = {section, section + 1};
    while (cause.lower > reach.lower && s->floor[cause.lower] <= latest) {
        cause.lower--;
    }
    while (cause.upper < reach.upper && s->floor[cause.upper - 1] <= latest) {
        cause.upper++;
    }
    s->weight[section] += FIRST_WEIGHT;
    return cause;
}

/* In each section, some box must be able to start low enough for all the rest to fit on top. */
static bool holds(search *s, interval range, interval *cause)
{
    s->job->work += 3 * (range.upper - range.lower);
    for (uint32_t section = range.lower; section < range.upper; section++) {
        uint64_t latest = s->packing->capacity - s->rest[section];
        if (s->rest[section] == 0 || can_start_by(s, s->witness[section], latest)) {
            continue;
        }
        uint32_t m = s->first_member[section];
        while (m < s->first_member[section + 1] && !can_start_by(s, s->members[m], latest)) {
            m++;
        }
        s->job->work += m - s->first_member[section];
        if (m == s->first_member[section + 1]) {
            *cause = explain(s, section, latest);
            return false;
        }
        s->witness[section] = s->members[m];
    }
    return true;
}

static bool lift(search *s, interval range, uint64_t height, interval *cause)
{
    for (uint32_t section = range.lower; section < range.upper; section++) {
        set(s, &s->floor[section], height);
    }
    interval affected = range;
    for (uint32_t i = 0; i < s->unplaced_count; i++) {
        uint32_t index = s->unplaced[i];
        const berth_box *box = &s->boxes[index];
        if ((box->lower < range.upper) & (range.lower < box->upper) & (s->low[index] < height)) {
            if (height > box->pin) {
                *cause = range;
                return false;
            }
            set(s, &s->low[index], height);
            affected = around(affected, (interval){box->lower, box->upper});
        }
    }
    s->job->work += 2 * s->unplaced_count + 6 * (range.upper - range.lower);
    return holds(s, affected, cause);
}

static bool same_span(const berth_box *a, const berth_box *b)
{
    return a->lower == b->lower && a->upper == b->upper;
}

static bool place(search *s, uint32_t index, uint64_t height, interval *cause)
{
    berth_box *box = &s->boxes[index];
    box->offset = offset_on(box, height);
    uint64_t top = box->offset + box->size;
    if (top > s->packing->capacity || box->offset < height) {
        *cause = (interval){box->lower, box->upper};
        return false;
    }
    uint32_t last = s->unplaced[--s->unplaced_count];
    s->unplaced[s->place_of[index]] = last;
    s->place_of[last] = s->place_of[index];
    s->unplaced[s->unplaced_count] = index;
    s->place_of[index] = s->unplaced_count;
    set(s, &s->low[index], WALL);
    for (uint32_t section = box->lower; section < box->upper; section++) {
        set(s, &s->rest[section], s->rest[section] - box->size);
        if (section > box->lower) {
            set(s, &s->crossing[section], s->crossing[section] - 1);
        }
    }
    /* Two boxes with one span, one on the other, could swap: so only one of the orders is tried. */
    for (uint32_t twin = index; twin-- > 0 && same_span(&s->boxes[twin], box);) {
        if (s->low[twin] != WALL && !s->job->model->has_alignments && !s->job->model->has_pins) {
            set(s, &s->banned[twin], top + 1);
        }
    }
    return lift(s, (interval){box->lower, box->upper}, top, cause);
}

/* The ground on either side of a valley. Nothing can rest across an edge that no box crosses. */
static uint64_t ground_before(const search *s, uint32_t edge)
{
    return s->crossing[edge] != 0 ? s->floor[edge - 1] : WALL;
}

static uint64_t ground_after(const search *s, uint32_t edge)
{
    return s->crossing[edge] != 0 ? s->floor[edge] : WALL;
}

static bool fill_in(search *s, interval valley, interval *cause)
{
    uint64_t height = berth_min(ground_before(s, valley.lower), ground_after(s, valley.upper));
    /* A box that fits in the space given up could rest there, and that has been tried. */
    for (uint32_t i = 0; i < s->unplaced_count; i++) {
        const berth_box *box = &s->boxes[s->unplaced[i]];
        if (box->lower >= valley.lower && box->upper <= valley.upper &&
            offset_on(box, s->floor[valley.lower]) + box->size <= height) {
            *cause = valley;
            return false;
        }
    }
    s->job->work += 2 * s->unplaced_count;
    return lift(s, valley, height, cause);
}

static bool take_branch(search *s, choice *c, interval *cause)
{
    uint32_t branch = c->next++;
    uint64_t height = s->floor[c->valley.lower];
    const berth_keyed *options = s->options.items + c->first_option;
    c->touched = c->valley;
    if (c->section == NO_VALLEY) {
        return fill_in(s, c->valley, cause);
    }
    if (branch == c->option_count) {
        for (uint32_t i = 0; i < c->option_count; i++) {
            set(s, &s->banned[options[i].index], height + 1);
        }
        return holds(s, c->valley, cause);
    }
    const berth_box *box = &s->boxes[options[branch].index];
    c->touched = (interval){box->lower, box->upper};
    const berth_box *tried = branch > 0 ? &s->boxes[options[branch - 1].index] : NULL;
    if (tried != NULL && same_span(tried, box) && tried->size == box->size &&
        tried->alignment == box->alignment && tried->pin == box->pin && tried < box) {
        *cause = c->touched;
        return false;
    }
    return place(s, options[branch].index, height, cause);
}

static bool may_rest(const search *s, uint32_t index)
{
    const berth_box *box = &s->boxes[index];
    uint32_t valley = s->valley_of[box->lower];
    return (valley == s->valley_of[box->upper - 1]) & (valley != NO_VALLEY) &
           (s->banned[index] <= s->low[index]);
}

/* Files each section of a valley under the valley's end, and counts the boxes that may rest on it.
 */
static void find_valleys(search *s)
{
    uint32_t sections = s->packing->sections;
    for (uint32_t start = 0, end = 0; start < sections; start = end) {
        uint64_t height = s->floor[start];
        end = start + 1;
        while (ground_after(s, end) == height) {
            end++;
        }
        bool is_valley = s->rest[start] != 0 && ground_before(s, start) > height &&
                         ground_after(s, end) > height;
        for (uint32_t section = start; section < end; section++) {
            s->valley_of[section] = is_valley ? end : NO_VALLEY;
        }
    }
    memset(s->option_changes, 0, (sections + 1) * sizeof(uint32_t));
    for (uint32_t i = 0; i < s->unplaced_count; i++) {
        uint32_t index = s->unplaced[i];
        if (may_rest(s, index)) {
            s->option_changes[s->boxes[index].lower]++;
            s->option_changes[s->boxes[index].upper]--;
        }
    }
    s->job->work += 6 * sections + 3 * s->unplaced_count + 100;
}

static void pick_section(search *s, choice *c)
{
    uint64_t best_options = 1;
    uint64_t best_weight = 0;
    uint32_t options = 0;
    for (uint32_t start = 0; start < s->packing->sections;) {
        uint32_t end = s->valley_of[start];
        if (end == NO_VALLEY) {
            options += s->option_changes[start++];
            continue;
        }
        bool any = false;
        for (uint32_t section = start; section < end; section++) {
            options += s->option_changes[section];
            uint64_t slack = s->packing->capacity - s->rest[section] - s->floor[section];
            uint64_t branches = options + (slack != 0);
            if (options != 0 && branches * best_weight < best_options * s->weight[section]) {
                best_options = branches;
                best_weight = s->weight[section];
                c->valley = (interval){start, end};
                c->section = section;
            }
            any |= options != 0;
        }
        if (!any) {
            c->valley = (interval){start, end};
            c->section = NO_VALLEY;
            return;
        }
        start = end;
    }
}

/* A box is snug where it ends at the valley's edge, and snugger if it is level with the ground. */
static uint64_t appeal(const search *s, const choice *c, uint32_t index)
{
    const berth_box *box = &s->boxes[index];
    if (box->pin != BERTH_UNPINNED) {
        return box->pin == s->floor[c->section] ? UINT64_MAX : 0;
    }
    uint64_t top = s->floor[c->section] + box->size;
    uint64_t snug = 0;
    if (box->lower == c->valley.lower) {
        snug += 1 + (uint64_t)(ground_before(s, box->lower) == top);
    }
    if (box->upper == c->valley.upper) {
        snug += 1 + (uint64_t)(ground_after(s, box->upper) == top);
    }
    return s->preference[index] + snug * s->snugness;
}

static berth_status add_choice(search *s)
{
    berth_heap *heap = &s->job->scratch.heap;
    uint32_t sections = s->packing->sections;
    BERTH_TRY(BERTH_ARRAY_RESERVE(heap, &s->choices, s->choices.count + 1));
    BERTH_TRY(BERTH_ARRAY_RESERVE(heap, &s->options, s->options.count + s->unplaced_count));
    BERTH_TRY(BERTH_ARRAY_RESERVE(heap, &s->trail,
                                  s->trail.count + 3 * sections + 2 * s->unplaced_count));
    choice *c = &s->choices.items[s->choices.count++];
    *c = (choice){s->trail.count, s->unplaced_count, .first_option = (uint32_t)s->options.count};
    find_valleys(s);
    pick_section(s, c);
    c->blamed = (interval){c->valley.lower - (s->crossing[c->valley.lower] != 0),
                           c->valley.upper + (s->crossing[c->valley.upper] != 0)};
    if (c->section == NO_VALLEY) {
        return BERTH_OK;
    }
    berth_keyed *options = s->options.items + c->first_option;
    for (uint32_t m = s->first_member[c->section]; m < s->first_member[c->section + 1]; m++) {
        uint32_t index = s->members[m];
        if (s->low[index] != WALL && may_rest(s, index)) {
            berth_keyed option = {appeal(s, c, index), index};
            uint32_t at = c->option_count++;
            for (; at > 0 && options[at - 1].key < option.key; at--) {
                options[at] = options[at - 1];
            }
            options[at] = option;
            s->job->work += 10 + c->option_count - at;
        }
    }
    s->options.count += c->option_count;
    return BERTH_OK;
}

/* Drops the choices that have no branch left, or that have nothing to do with the failure. */
static void back_up(search *s, interval cause)
{
    while (s->choices.count > 0) {
        choice *c = &s->choices.items[s->choices.count - 1];
        if (cause.lower < c->touched.upper && c->touched.lower < cause.upper) {
            cause = c->blamed = around(c->blamed, cause);
            if (c->next <= c->option_count) {
                return;
            }
        }
        s->options.count = c->first_option;
        s->choices.count--;
    }
}

static void choose_preferences(search *s)
{
    berth_job *job = s->job;
    uint64_t size_weight = berth_job_draw(job, 17);
    uint64_t noise = UINT64_C(1) << (8 + berth_job_draw(job, 6));
    s->snugness = UINT64_C(1) << (8 + berth_job_draw(job, 8));
    uint64_t luck = 0;
    for (uint32_t i = 0; i < s->packing->count; i++) {
        const berth_box *box = &s->boxes[i];
        luck = i > 0 && same_span(box - 1, box) ? luck : berth_job_draw(job, noise);
        s->preference[i] = size_weight * berth_log2(box->size) +
                           (16 - size_weight) * berth_log2(box->upper - box->lower) + luck;
    }
    for (uint32_t section = 0; section < s->packing->sections; section++) {
        s->weight[section] = (s->weight[section] * 7 + FIRST_WEIGHT) / 8 + berth_job_draw(job, 2);
    }
    job->work += 30 * (uint64_t)(s->packing->count + s->packing->sections);
}

static bool may_go_on(const search *s)
{
    return s->job->work < s->packing->work_limit && !berth_job_is_aborted(s->job);
}

static berth_status dive(search *s, uint64_t failures)
{
    undo(s, 0, s->packing->count);
    s->choices.count = 0;
    s->options.count = 0;
    choose_preferences(s);
    BERTH_TRY(add_choice(s));
    while (failures > 0 && s->packing->outcome == BERTH_PACKING_UNKNOWN && may_go_on(s)) {
        choice *c = &s->choices.items[s->choices.count - 1];
        interval cause = {0};
        undo(s, c->trail_count, c->unplaced_count);
        if (!take_branch(s, c, &cause)) {
            failures--;
            back_up(s, around(cause, c->touched));
            s->packing->outcome =
                s->choices.count == 0 ? BERTH_PACKING_IMPOSSIBLE : BERTH_PACKING_UNKNOWN;
        } else if (s->unplaced_count == 0) {
            s->packing->outcome = BERTH_PACKING_FOUND;
        } else {
            BERTH_TRY(add_choice(s));
        }
    }
    return BERTH_OK;
}

static berth_status take_arrays(search *s, berth_scratch *scratch)
{
    size_t count = s->packing->count;
    size_t edges = s->packing->sections + 1;
    size_t members = 0;
    for (size_t i = 0; i < count; i++) {
        members += s->boxes[i].upper - s->boxes[i].lower;
    }
    BERTH_TAKE(scratch, s->floor, edges);
    BERTH_TAKE(scratch, s->rest, edges);
    BERTH_TAKE(scratch, s->crossing, edges);
    BERTH_TAKE(scratch, s->weight, edges);
    BERTH_TAKE(scratch, s->first_member, edges + 1);
    BERTH_TAKE(scratch, s->witness, edges);
    BERTH_TAKE(scratch, s->valley_of, edges);
    BERTH_TAKE(scratch, s->option_changes, edges);
    BERTH_TAKE(scratch, s->low, count);
    BERTH_TAKE(scratch, s->banned, count);
    BERTH_TAKE(scratch, s->unplaced, count);
    BERTH_TAKE(scratch, s->place_of, count);
    BERTH_TAKE(scratch, s->preference, count);
    BERTH_TAKE(scratch, s->members, members);
    BERTH_TAKEN(scratch);
    s->job->work += 6 * members + 1000;
    return BERTH_OK;
}

/* Says whether the boxes could fit at all. */
static bool set_up(search *s)
{
    const berth_packing *packing = s->packing;
    for (uint32_t i = 0; i < packing->count; i++) {
        const berth_box *box = &s->boxes[i];
        s->unplaced[i] = s->place_of[i] = i;
        for (uint32_t section = box->lower; section < box->upper; section++) {
            s->low[i] = berth_max(s->low[i], packing->floors[section]);
            s->rest[section] += box->size;
            s->crossing[section] += section > box->lower;
            s->first_member[section + 2]++;
            s->witness[section] = i;
        }
    }
    for (uint32_t section = 0; section < packing->sections; section++) {
        s->first_member[section + 2] += s->first_member[section + 1];
        s->floor[section] = packing->floors[section];
        s->weight[section] = FIRST_WEIGHT;
        if (s->rest[section] > packing->capacity) {
            return false;
        }
    }
    for (uint32_t i = 0; i < packing->count; i++) {
        for (uint32_t section = s->boxes[i].lower; section < s->boxes[i].upper; section++) {
            s->members[s->first_member[section + 1]++] = i;
        }
    }
    return holds(s, (interval){0, packing->sections}, &(interval){0});
}

berth_status berth_valleys_search(berth_job *job, berth_packing *packing)
{
    search s = {.job = job, .packing = packing, .boxes = packing->boxes};
    berth_scratch scratch = {0};
    berth_status status = take_arrays(&s, &scratch);
    packing->outcome = BERTH_PACKING_UNKNOWN;
    if (status == BERTH_OK && !set_up(&s)) {
        packing->outcome = BERTH_PACKING_IMPOSSIBLE;
    }
    /* Luby's sequence: 1, 1, 2, 1, 1, 2, 4, and so on. */
    uint64_t round = 1;
    uint64_t length = 1;
    while (status == BERTH_OK && packing->outcome == BERTH_PACKING_UNKNOWN && may_go_on(&s)) {
        status = dive(&s, length * FAILURES_PER_RESTART);
        bool ends_round = (round & -round) == length;
        round += ends_round;
        length = ends_round ? 1 : 2 * length;
    }
    BERTH_ARRAY_FREE(&job->scratch.heap, &s.trail);
    BERTH_ARRAY_FREE(&job->scratch.heap, &s.choices);
    BERTH_ARRAY_FREE(&job->scratch.heap, &s.options);
    return berth_scratch_free(&scratch, status);
}
