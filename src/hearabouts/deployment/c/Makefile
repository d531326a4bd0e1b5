# make          builds the example program `classify`
# make test     checks each stage against the test vectors
# make library  builds libhearabouts.a, also with a cross-compiler: make library CC=... AR=... CFLAGS=...
#
# The FFT is KISS FFT (on Debian: apt install libkissfft-dev). For another one, set these three.
FFT_SOURCES ?= fft_kiss.c
FFT_CFLAGS ?= $(shell pkg-config --cflags kissfft-float 2>/dev/null || echo -I/usr/include/kissfft)
FFT_LIBS ?= $(shell pkg-config --libs kissfft-float 2>/dev/null || echo -lkissfft-float)

CFLAGS ?= -O3
WARNINGS ?= -std=c99 -Wall -Wextra -Werror
# It lets the compiler vectorize sums, and inline rounding. The front end passes the network only finite values.
NETWORK_CFLAGS ?= -ffast-math
OBJECTS := frontend.o smoother.o model.o network.o $(FFT_SOURCES:.c=.o)

.PHONY: all library test clean
all: classify
library: libhearabouts.a

test: test_vectors
	./test_vectors

classify: main.o libhearabouts.a
test_vectors: test_vectors.o libhearabouts.a
classify test_vectors:
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(FFT_LIBS) -lm

libhearabouts.a: $(OBJECTS)
	$(RM) $@
	$(AR) rcs $@ $^

network.o: SOURCE_CFLAGS = $(NETWORK_CFLAGS)
$(FFT_SOURCES:.c=.o): SOURCE_CFLAGS = $(FFT_CFLAGS)
%.o: %.c hearabouts.h model.h
	$(CC) $(WARNINGS) $(CFLAGS) $(SOURCE_CFLAGS) -I. -c -o $@ $<

clean:
	$(RM) classify test_vectors libhearabouts.a main.o test_vectors.o $(OBJECTS)
