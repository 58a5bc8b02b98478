/* What the figures of --plot share. They are SVG, and have one pair of axes for each HEIGHT. */
#ifndef TSR_CLI_PLOT_H
#define TSR_CLI_PLOT_H

#include "cli.h"

enum { WIDTH = 640, HEIGHT = 380, LEFT = 64, RIGHT = 620, TOP = 64, BOTTOM = 330 };

const char *colour_of(size_t series);

/* The last part of a path, as text. */
void put_name(FILE *out, const char *path);

void draw_title(FILE *out, const char *path);
void draw_x_tick(FILE *out, double x, const char *label);
void draw_y_tick(FILE *out, double y, double value); /* a small one for NaN */
void draw_frame(FILE *out, const char *x_title, const char *y_title);

/* Of ticks along so many things. */
size_t tick_step(size_t count);
void draw_layer_ticks(FILE *out, size_t layers);

/* Of ticks along a range of numbers: 1, 2 or 5 times a power of ten. */
double tick_spacing(double range);

/* For one of use_kinds, under the scores and the kinds before it. */
void draw_expert_use(FILE *out, json_object *report, size_t kind);

#endif
